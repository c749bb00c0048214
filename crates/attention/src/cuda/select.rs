//! Which kernel runs a problem.

use warpcell_core::{Error, Result};
use warpcell_cuda::{Gpu, Kernel};

use super::mla;
use super::params::INTERFACE;
use super::plan::Pass;
use crate::problem::{Attention, Format, Splitting};

/// Past two decode blocks' rows, reading each tile once for a wide block wins.
pub(super) const MOST_NARROW_ROWS: u64 = 32;

/// The fastest kernel in the pack that takes this pass.
pub(super) fn attention_kernel(
    gpu: &'static Gpu,
    problem: &Attention,
    splitting: Splitting,
    pass: Pass,
) -> Result<&'static Kernel> {
    if let Some(kernel) = mla::kernel(gpu, problem, splitting, pass)? {
        return Ok(kernel);
    }
    if let Some(name) = tensor_core_kernel(problem, splitting, pass)
        && let Some(kernel) = gpu.kernel(name, INTERFACE)?
    {
        return Ok(kernel);
    }
    required_kernel(gpu, "attention_portable")
}

pub(super) fn required_kernel(gpu: &'static Gpu, name: &str) -> Result<&'static Kernel> {
    let kernel = gpu.kernel(name, INTERFACE)?;
    kernel.ok_or_else(|| {
        Error::Unavailable(format!("the cell's pack has no kernel {name}: build the cell again"))
    })
}

pub(super) fn define(kernel: &Kernel, key: &str) -> u32 {
    kernel.define(key).unwrap_or(0) as u32
}

/// The tensor-core kernel that suits a pass, if one does. A pack for a GPU before SM 80 will not have it.
fn tensor_core_kernel(problem: &Attention, splitting: Splitting, pass: Pass) -> Option<&'static str> {
    macro_rules! by_size {
        ($family:literal) => {
            [concat!($family, "_d64"), concat!($family, "_d128"), concat!($family, "_d256")]
        };
    }
    if problem.format == Format::F32 || !problem.has_aligned_cache() {
        return None;
    }
    let wide = !splitting.batch_invariant && problem.rows_sharing_keys(pass) > MOST_NARROW_ROWS;
    let names = match (problem.cache.format, wide) {
        (Format::F32, _) => return None,
        (Format::F16, false) => by_size!("decode_f16"),
        (Format::F16, true) => by_size!("wide_f16"),
        (Format::Bf16, false) => by_size!("decode_bf16"),
        (Format::Bf16, true) => by_size!("wide_bf16"),
        (Format::Fp8, _) => by_size!("decode_fp8"),
        (Format::Int8, _) => by_size!("decode_int8"),
        (Format::Int4, _) => by_size!("decode_int4"),
    };
    let dim = problem.cache.sides[0].dim.max(problem.cache.sides[1].dim);
    names.get(dim.div_ceil(64).next_power_of_two().ilog2() as usize).copied()
}
