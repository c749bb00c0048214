use warpcell_core::{Error, Result};
use warpcell_cuda::Gpu;

/// In the order of `Fault` in `kernels/interface.h`.
const FAULTS: [(&str, &str); 5] = [
    ("seq_lens", "a length is negative, past the cache or cos_sin, or too short for shared_prefix"),
    ("cu_q_lens", "an entry is negative, past q's tokens, or less than the one before"),
    ("page_table", "a page number is outside the cache, or a page pointer is null or misaligned"),
    ("slots", "a slot is past the end of the cache"),
    ("k_scale or v_scale", "an fp8 scale is not positive and finite"),
];

/// Reports, and forgets, the bad values that kernels on this GPU have met since the last call.
///
/// It reads host memory and waits for nothing, so it covers the kernels that have run by now. Those kernels made
/// no stray access, but the outputs of the requests concerned mean nothing.
pub fn check_faults(gpu: &Gpu) -> Result<()> {
    let raised = gpu.take_faults();
    let mut faults =
        FAULTS.iter().enumerate().filter(|(code, _)| raised >> code & 1 != 0).map(|(_, fault)| fault);
    let Some((name, reason)) = faults.next() else { return Ok(()) };
    let others: String = faults.map(|(name, reason)| format!("; {name}: {reason}")).collect();
    Err(Error::argument(name, format!("{reason}{others} (found by a kernel on {})", gpu.device())))
}
