//! The CUDA driver, kernel packs, streams and device memory.
//!
//! Nothing links to CUDA, and the driver is not opened until a [`Runtime`] is asked for. Runtimes, GPUs and
//! kernels then last as long as the process, as the driver's primary contexts do.

mod buffer;
mod driver;
mod gpu;
mod graph;
mod kernel;
mod packs;
mod runtime;
mod scratch;
mod search;
mod stream;
mod timing;

pub use buffer::Buffer;
pub use driver::Version;
pub use gpu::{FAULT_CODES, Gpu, Properties};
pub use graph::Graph;
pub use kernel::Kernel;
pub use runtime::{Runtime, cell, set_cell};
pub use scratch::Scratch;
pub use stream::{Launch, OwnedStream, Stream};
pub use warpcell_pack::{Pack, interface_hash};

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use warpcell_core::Result;

/// Everything guarded here is valid at each step, so a caller's panic need not disable it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fills `cell` once, under `turn`. A failure is not kept, so a later call tries again.
fn get_or_try_init<'a, T>(
    cell: &'a OnceLock<T>,
    turn: &Mutex<()>,
    make: impl FnOnce() -> Result<T>,
) -> Result<&'a T> {
    if let Some(value) = cell.get() {
        return Ok(value);
    }
    let _turn = lock(turn);
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}
