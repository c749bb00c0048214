//! What is particular to multi-head latent attention: its kernels, and the cost of splitting its wide rows.

use warpcell_core::Result;
use warpcell_cuda::{Gpu, Kernel};

use super::params::INTERFACE;
use super::plan::{Machine, Pass};
use crate::problem::{Attention, Format, Splitting};

/// The sizes of a key and of the value that is its first columns.
const DIMS: [u32; 2] = [576, 512];
const NARROW_ROWS: u32 = 16;
/// The rows of a wide block in a short call.
const SHORT_ROWS: u32 = 32;
/// Up to this many keys for each multiprocessor, starting and merging take longer than reading.
const FEW_KEYS: u64 = 128;

/// Whether blocks of `rows` rows leave most of the GPU free unless split, and then have few keys each.
fn is_short(problem: &Attention, splitting: Splitting, pass: Pass, rows: u32, multiprocessors: u32) -> bool {
    let (units, multiprocessors) =
        (problem.most_units(pass, problem.requests.batch, rows), u64::from(multiprocessors));
    let keys = u64::from(problem.requests.capacity.min(problem.scoring.window));
    !splitting.batch_invariant && 2 * units <= multiprocessors && units * keys <= FEW_KEYS * multiprocessors
}

/// The kernel for a pass, if this is latent attention and the pack has one. Only sm_90a has the wide kernel, which
/// reads faster even for few rows, but takes longer to start.
pub(super) fn kernel(
    gpu: &'static Gpu,
    problem: &Attention,
    splitting: Splitting,
    pass: Pass,
) -> Result<Option<&'static Kernel>> {
    let cache = &problem.cache;
    let latent = cache.v_in_k != 0 && cache.sides.map(|side| side.dim) == DIMS;
    if !latent || cache.format != problem.format || !problem.has_aligned_cache() {
        return Ok(None);
    }
    let (narrow, wide) = match cache.format {
        Format::F16 => ("mla_narrow_f16", "mla_wide_f16"),
        Format::Bf16 => ("mla_narrow_bf16", "mla_wide_bf16"),
        _ => return Ok(None),
    };
    let few_rows = problem.rows_sharing_keys(pass) <= NARROW_ROWS.into();
    if !(few_rows && is_short(problem, splitting, pass, NARROW_ROWS, gpu.properties().multiprocessors))
        && let Some(kernel) = gpu.kernel(wide, INTERFACE)?
    {
        return Ok(Some(kernel));
    }
    gpu.kernel(narrow, INTERFACE)
}

/// Whether it is one of the kernels above.
pub(super) fn owns(kernel: &Kernel) -> bool {
    kernel.name().starts_with("mla_")
}

/// The rows that a block takes. In a short call, half as many rows on twice as many multiprocessors are faster.
pub(super) fn block_rows(problem: &Attention, splitting: Splitting, pass: Pass, machine: Machine) -> u32 {
    let short = is_short(problem, splitting, pass, machine.rows, machine.multiprocessors);
    if short { machine.rows.min(SHORT_ROWS) } else { machine.rows }
}

/// How many times faster the whole GPU moves states than one block reads keys.
pub(super) const MERGE_SPEED: f32 = 32.;

/// The keys that a block asks L2 for while the previous kernel ends: a little more than its ring holds. Where
/// several blocks have the same keys, that only delays them.
pub(super) fn early_keys(request_rows: u32, block_rows: u32) -> u32 {
    if request_rows <= block_rows { 200 } else { 0 }
}

/// The spare blocks for `units` units.
///
/// A split's state is as large as a hundred keys, so equal requests are split only as far as fills whole waves
/// of blocks. The blocks short of one more split for each are left for the long requests of a ragged batch.
pub(super) fn spare_blocks(units: u64, multiprocessors: u64) -> u64 {
    /// What a further block costs, as a share of a unit of typical length.
    const OVERHEAD: f32 = 0.06;
    const MERGE_BATCH: u64 = 16;
    if 2 * units <= multiprocessors {
        // One state more than a merging lane loads at once would take a second round.
        let splits = multiprocessors / units;
        return if splits > MERGE_BATCH {
            units * (splits / MERGE_BATCH * MERGE_BATCH - 1)
        } else {
            multiprocessors - units
        };
    }
    let time =
        |splits: &u64| (units * splits).div_ceil(multiprocessors) as f32 * (1. / *splits as f32 + OVERHEAD);
    let affordable = (2..=3).filter(|splits| units * splits <= 3 * multiprocessors);
    let splits = [1].into_iter().chain(affordable).min_by(|a, b| time(a).total_cmp(&time(b))).unwrap_or(1);
    units * (splits - 1) + (units - 1).min(multiprocessors / splits)
}

#[cfg(test)]
mod tests {
    use super::spare_blocks;

    #[test]
    fn equal_requests_fill_whole_waves() {
        let splits = |units| 1 + spare_blocks(units, 132) / units;
        assert_eq!([1, 4, 10, 64, 80, 128, 1000].map(splits), [128, 32, 13, 2, 3, 1, 1]);
    }

    #[test]
    fn a_large_batch_keeps_blocks_for_its_long_requests() {
        assert!((67..2000).all(|units| spare_blocks(units, 132) % units >= 44));
    }
}
