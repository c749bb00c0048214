//! The CUDA back end: finds kernels, and launches them as planned.
//!
//! Every kernel is a dependent launch, and waits for the one ahead before it writes or relies on memory.

mod faults;
mod mla;
mod params;
mod plan;
mod select;
mod sizes;
#[cfg(test)]
mod tests;

pub use faults::check_faults;
use params::{AppendParams, AttentionParams};
use plan::{Machine, Pass, Plan};
use select::{attention_kernel, define, required_kernel};
use warpcell_core::Result;
use warpcell_cuda::{Kernel, Launch, Scratch, Stream};

use crate::problem::{Append, Attention, Merge, Plane, Splitting};

/// # Safety
/// `problem` must come from validation, on the stream's device.
pub(crate) unsafe fn attention(stream: Stream, problem: &Attention, splitting: Splitting) -> Result<()> {
    let problem = &plan::with_rows_spread(problem, splitting);
    let prepare = |pass| -> Result<(&Kernel, Plan)> {
        let kernel = attention_kernel(stream.gpu(), problem, splitting, pass)?;
        let multiprocessors = stream.gpu().properties().multiprocessors;
        let mut machine = Machine {
            rows: define(kernel, "ROWS"),
            threads: define(kernel, "THREADS"),
            multiprocessors,
            bundles: kernel.name().starts_with("decode"),
            latent: mla::owns(kernel),
        };
        if machine.latent {
            machine.rows = mla::block_rows(problem, splitting, pass, machine);
        }
        Ok((kernel, plan::plan(problem, splitting, pass, machine)?))
    };
    let prefix = plan::shares_prefix(problem, splitting).then(|| prepare(Pass::Prefix)).transpose()?;
    let (kernel, mut plan) = prepare(if prefix.is_some() { Pass::Suffix } else { Pass::Whole })?;
    plan.division.prefix_parts = prefix.map_or(0, |(_, prefix)| prefix.division.prefix_parts);

    let mut params = AttentionParams::new(problem, stream.gpu().fault_address()?);
    let store_first = plan::stores_first(problem);
    let mut run = |scratch: Scratch| {
        if store_first {
            let rows = 2 * u64::from(problem.query_tokens() * problem.cache.kv_heads);
            // SAFETY: the kernel takes these parameters, and checks the lengths and pages that it reads.
            unsafe { launch_by_rows(stream, "append_queries", rows, &params) }?;
            params.problem.new_kv = [Plane::default(); 2];
        }
        (params.counters, params.partials) = (scratch.zeroed, scratch.data);
        params.prefix_states = scratch.data + plan.partial_bytes;
        let batch = problem.requests.batch;
        let suffixes = (0..batch).step_by(plan.division.requests as usize).map(|first| {
            let mut share = plan;
            (share.division.first_request, share.division.requests) =
                (first, plan.division.requests.min(batch - first));
            (kernel, share)
        });
        prefix.into_iter().chain(suffixes).try_for_each(|(kernel, plan)| {
            params.divide(plan.division);
            // SAFETY: as above, and the plan sized the scratch memory for any lengths.
            unsafe { launch(stream, kernel, plan.blocks, &params) }
        })
    };
    match (4 * plan.slots, plan.partial_bytes + problem.prefix_state_bytes(plan.division.prefix_parts)) {
        (0, 0) => run(Scratch { zeroed: 0, data: 0 }),
        (zeroed_bytes, bytes) => stream.with_scratch(zeroed_bytes as usize, bytes as usize, run),
    }
}

/// # Safety
/// As for [`attention`].
pub(crate) unsafe fn append(stream: Stream, problem: &Append) -> Result<()> {
    let params = AppendParams { problem: *problem, faults: stream.gpu().fault_address()? };
    let rows = 2 * u64::from(problem.tokens * problem.cache.kv_heads);
    // SAFETY: the kernel takes these parameters, and checks the slots that it reads.
    unsafe { launch_by_rows(stream, "append_kv", rows, &params) }
}

/// # Safety
/// As for [`attention`].
pub(crate) unsafe fn merge(stream: Stream, problem: &Merge) -> Result<()> {
    // SAFETY: the kernel takes these parameters.
    unsafe { launch_by_rows(stream, "merge_states", (problem.rows * problem.heads).into(), problem) }
}

/// Launches a kernel that gives each row a warp.
///
/// # Safety
/// As for [`Stream::launch`].
unsafe fn launch_by_rows<P: Copy>(stream: Stream, name: &str, rows: u64, params: &P) -> Result<()> {
    let kernel = required_kernel(stream.gpu(), name)?;
    let blocks = rows.div_ceil((define(kernel, "THREADS") / 32).into()) as u32;
    // SAFETY: passed on to the caller.
    unsafe { launch(stream, kernel, blocks, params) }
}

/// # Safety
/// As for [`Stream::launch`].
unsafe fn launch<P: Copy>(stream: Stream, kernel: &Kernel, blocks: u32, params: &P) -> Result<()> {
    let (threads, shared_bytes) = (define(kernel, "THREADS"), define(kernel, "SHARED_BYTES"));
    // SAFETY: passed on to the caller; the shape is the one that the kernel was compiled for.
    unsafe { stream.launch(kernel, Launch { blocks, threads, shared_bytes, dependent: true }, params) }
}
