//! The CPU back end.
//!
//! A call checks its lengths and pages (`batch`), stores any new tokens (`append`), cuts the work up (`plan`), and
//! walks each piece of it a tile at a time (`sweep`). Only `math` is compiled for each SIMD level.

mod append;
mod batch;
mod math;
mod memory;
mod merge;
mod plan;
mod prefetch;
mod state;
mod sweep;
#[cfg(test)]
mod tests;
mod tile;

use std::sync::OnceLock;

pub(crate) use append::append;
use batch::Batch;
use memory::{float, read};
pub(crate) use merge::merge;
use plan::{Job, Plan};
use state::{States, Weight};
use warpcell_core::Result;
use warpcell_cpu::for_each;
use warpcell_cpu::simd::{Encoding, Fp8};

use crate::MAX_VALUE_DIM;
use crate::problem::{Attention, Format, Splitting};

/// # Safety
/// `problem` must have been validated from live host memory.
pub(crate) unsafe fn attention(problem: &Attention, splitting: Splitting) -> Result<()> {
    // SAFETY: the caller's promise.
    let batch = unsafe { Batch::check(problem, splitting) }?;
    append::append_queries(&batch);

    let heads = problem.heads as usize;
    let prefix_rows = if batch.prefix > 0 { batch.queries.len() * heads } else { 0 };
    let prefixes = vec![OnceLock::new(); prefix_rows];
    if batch.prefix > 0 {
        run(&batch, &Plan::shared_prefix(&batch, splitting), &|query, head, weight, values| {
            prefixes[query * heads + head].get_or_init(|| (weight, values.to_vec()));
        });
    }
    run(&batch, &Plan::own_keys(&batch, splitting), &|query, head, mut weight, values| {
        if let Some((prefix, prefix_values)) = prefixes.get(query * heads + head).and_then(OnceLock::get) {
            weight.absorb(values, *prefix, prefix_values);
        }
        // SAFETY: `run` gives each head of each query once.
        unsafe { write_output(&batch, query, head, weight, values) };
    });
    Ok(())
}

/// Takes the state of a query's head, by their indices.
type Finish<'a> = dyn Fn(usize, usize, Weight, &mut [f32]) + Sync + 'a;

/// Carries out `plan`, and calls `finish` once for each of its rows.
fn run(batch: &Batch<'_>, plan: &Plan, finish: &Finish<'_>) {
    let value_dim = batch.problem.cache.sides[1].dim as usize;
    let finish_row = |job: &Job, row, weight, values: &mut [f32]| {
        let (query, head) = job.row(row);
        finish(query, head, weight, values);
    };
    let parts: Vec<OnceLock<States>> = vec![OnceLock::new(); plan.parts];
    for_each(plan.tasks.len(), |index| {
        let task = &plan.tasks[index];
        let (job, mut next_part) = (&plan.jobs[task.job], task.part);
        sweep::attend(batch, job, task, &mut |states| match &mut next_part {
            Some(part) => {
                _ = parts[*part].set(states.clone());
                *part += 1;
            }
            None => (0..job.rows()).for_each(|row| {
                let (weight, values) = states.row_mut(row);
                finish_row(job, row, *weight, values);
            }),
        });
    });
    for_each(plan.joins.len(), |index| {
        let join = &plan.joins[index];
        for row in join.rows.clone() {
            let (mut weight, values) = (Weight::EMPTY, &mut [0.0; MAX_VALUE_DIM][..value_dim]);
            for part in parts[join.parts.clone()].iter().filter_map(OnceLock::get) {
                let (part_weight, part_values) = part.row(row);
                weight.absorb(values, part_weight, part_values);
            }
            finish_row(&plan.jobs[join.job], row, weight, values);
        }
    });
}

/// # Safety
/// `head` must be one of q's, and no other thread may be writing the same row.
unsafe fn write_output(batch: &Batch<'_>, query: usize, head: usize, mut weight: Weight, values: &mut [f32]) {
    let Attention { cache, scoring, out, lse, format, .. } = batch.problem;
    let query = &batch.queries[query];
    // SAFETY: the query and head are inside the validated shapes, and the row is this thread's.
    unsafe {
        if scoring.sinks != 0 {
            let sink = Weight::of_one(read(scoring.sinks as usize + 4 * head));
            weight.absorb(values, sink, &[0.0; MAX_VALUE_DIM]);
        }
        if cache.format == Format::Fp8 {
            let scale = cache.sides[1].fp8_scale(head / batch.group);
            weight.normalise(values, Fp8::UNIT);
            values.iter_mut().for_each(|value| *value *= scale);
        } else {
            weight.normalise(values, 1.0);
        }
        float(*format).write(values, memory::pointer(query.address(out, head)));
        if lse.base != 0 {
            memory::write(query.address(lse, head), weight.log_sum_exp());
        }
    }
}
