//! What is particular to multi-head latent attention: its kernels, and the cost of splitting its wide rows.

use warpcell_core::Result;
use warpcell_cuda::{Gpu, Kernel};

use super::params::INTERFACE;
use super::plan::{Machine, Pass, tune};
use crate::problem::{Attention, Format, Splitting};

/// The sizes of a key and of the value that is its first columns.
const DIMS: [u32; 2] = [576, 512];
/// A narrow block's rows. More would read the cache twice, where a wide block reads it once.
const NARROW_ROWS: u64 = 16;

/// The kernel for a pass, if this is latent attention and the pack has one. Only sm_90a has the wide kernel.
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
    let rows =
        if splitting.batch_invariant { problem.group().into() } else { problem.rows_sharing_keys(pass) };
    if rows > tune("MLA_NARROW", NARROW_ROWS as f32) as u64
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

/// The rows that a block takes. With few keys to a block, most of its time goes in loading queries and in storing
/// and merging states, so half as many rows on twice as many multiprocessors is faster.
pub(super) fn block_rows(problem: &Attention, splitting: Splitting, pass: Pass, machine: Machine) -> u32 {
    const FEW_KEYS: u64 = 128;
    let units = problem.most_units(pass, problem.requests.batch, machine.rows);
    let keys = u64::from(problem.requests.capacity.min(problem.scoring.window));
    let few = units * keys <= FEW_KEYS * u64::from(machine.multiprocessors)
        && 2 * units <= machine.multiprocessors.into();
    if few && !splitting.batch_invariant {
        machine.rows.min(tune("MLA_ROWS", 32.) as u32)
    } else {
        machine.rows
    }
}

/// How many times faster the whole GPU moves states than one block reads keys.
pub(super) fn merge_speed() -> f32 {
    tune("MLA_MERGE", 32.)
}

/// The spare blocks for `units` units.
///
/// A split's state is as large as a hundred keys, so equal requests are split only as far as fills whole waves
/// of blocks. The blocks short of one more split for each are left for the long requests of a ragged batch.
pub(super) fn spare_blocks(units: u64, multiprocessors: u64) -> u64 {
    /// What a further block costs, as a share of a unit of typical length.
    const OVERHEAD: f32 = 0.06;
    if 2 * units <= multiprocessors {
        return (multiprocessors as f32 * tune("MLA_FILL", 1.)) as u64 - units;
    }
    let time =
        |splits: &u64| (units * splits).div_ceil(multiprocessors) as f32 * (1. / *splits as f32 + OVERHEAD);
    let affordable = (2..=3).filter(|splits| units * splits <= 3 * multiprocessors);
    let splits = [1].into_iter().chain(affordable).min_by(|a, b| time(a).total_cmp(&time(b))).unwrap_or(1);
    units * (splits - 1) + (units - 1).min(multiprocessors / splits)
}
