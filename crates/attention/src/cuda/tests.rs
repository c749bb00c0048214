//! Plans for an H100, made with no GPU.

use std::fmt::Write;

use super::plan::{Machine, Pass, Plan, plan, stores_first};
use crate::problem::{Attention, Format, Splitting};

const DECODE: Machine =
    Machine { rows: 16, threads: 256, bundles: true, multiprocessors: 132, latent: false };
const WIDE: Machine = Machine { rows: 128, threads: 128, bundles: false, ..DECODE };

/// 32 query heads over 8 KV heads of 128, with room for 8192 tokens in a request.
fn problem(format: Format, batch: u32, q_tokens: u32) -> Attention {
    let mut problem = Attention { heads: 32, format: Format::Bf16, ..Attention::default() };
    (problem.cache.format, problem.cache.kv_heads) = (format, 8);
    problem.cache.sides.iter_mut().for_each(|side| side.dim = 128);
    (problem.requests.batch, problem.requests.q_tokens, problem.requests.capacity) = (batch, q_tokens, 8192);
    problem.scoring.window = crate::MAX_LENGTH as u32;
    problem
}

fn ragged(batch: u32, tokens: u32) -> Attention {
    let mut problem = problem(Format::Bf16, batch, tokens);
    problem.requests.cu_q_lens = 256;
    problem
}

fn whole(problem: &Attention, machine: Machine) -> Plan {
    plan(problem, Splitting::default(), Pass::Whole, machine).unwrap()
}

#[test]
fn plans_across_batch_sizes() {
    let mut table = String::from("cache batch  requests bundle blocks spare scratch\n");
    for format in [Format::Bf16, Format::Fp8] {
        for batch in [1, 4, 8, 9, 16, 17, 64, 256, 1000] {
            let Plan { division, blocks, partial_bytes, .. } = whole(&problem(format, batch, 1), DECODE);
            let (name, bundle) = (format!("{format:?}"), 1 << division.bundle_shift);
            let (requests, spare) = (division.requests, division.spare_blocks);
            writeln!(
                table,
                "{name:5} {batch:5} {requests:9} {bundle:6} {blocks:6} {spare:5} {partial_bytes:7}"
            )
            .unwrap();
        }
    }
    insta::assert_snapshot!(table);
}

#[test]
fn chunked_prompts_take_one_launch_and_are_not_split_to_fill_a_wave() {
    for tokens in [1100, 1200, 1700, 4096] {
        let Plan { division, blocks, .. } = whole(&ragged(4, tokens), WIDE);
        assert_eq!(division.requests, 4);
        assert!(2 * division.spare_blocks < blocks);
    }
}

#[test]
fn a_ragged_step_that_may_hold_a_prompt_stores_its_tokens_first() {
    let fused = |mut problem: Attention| {
        problem.new_kv[0].base = 256;
        stores_first(&problem)
    };
    assert_eq!([ragged(64, 192), ragged(500, 500), ragged(500, 2547)].map(fused), [false, false, true]);
    assert_eq!([4, 9].map(|tokens| fused(problem(Format::Bf16, 64, tokens))), [false, true]);
}

#[test]
fn forced_splits_past_the_scratch_limit_are_refused() {
    let splitting = Splitting { forced: Some(128), ..Splitting::default() };
    let refusal = plan(&problem(Format::Bf16, 1, 4096), splitting, Pass::Whole, WIDE).unwrap_err();
    assert!(refusal.to_string().starts_with("splits: needs"));
}
