//! Running a call on the CPU or on a framework's stream.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::OnceLock;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use warpcell::cuda::{Runtime, Stream, set_cell};
use warpcell::{Device, Executor, Result};

use crate::scalars::{Given, count};
use crate::{bad_value, exception};

static DEFAULT_PACKS: OnceLock<PathBuf> = OnceLock::new();
/// Set by the first call on a GPU.
static RUNTIME: OnceLock<&'static Runtime> = OnceLock::new();

/// A device, and the framework's current stream on it.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) device: Device,
    pub(crate) stream: usize,
}

/// PyO3 asks for `Send` only to keep Python objects out of a detached closure.
struct SameThread<F>(F);

// SAFETY: `Python::detach` runs its closure on the calling thread, and ours hold only tensor views.
unsafe impl<F> Send for SameThread<F> {}

impl<F> SameThread<F> {
    fn into_inner(self) -> F {
        self.0
    }
}

impl Place {
    /// Runs `work`, which must touch no Python object, without the GIL. A launch needs that as much as CPU work
    /// does, because it blocks when the stream's queue is full.
    pub(crate) fn run(self, py: Python<'_>, work: impl FnOnce(Executor) -> Result<()>) -> PyResult<()> {
        let call = SameThread(AssertUnwindSafe(|| work(self.executor()?)));
        match py.detach(|| catch_unwind(call.into_inner())) {
            Ok(result) => result.map_err(exception),
            Err(panic) => {
                let message = panic.downcast_ref::<String>().map(String::as_str);
                let message = message.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
                Err(PyRuntimeError::new_err(format!("a bug in warpcell: {message}")))
            }
        }
    }

    fn executor(self) -> Result<Executor> {
        Ok(match self.device {
            Device::Cpu => Executor::Cpu,
            Device::Cuda(ordinal) => {
                let gpu = runtime()?.gpu(ordinal)?;
                // SAFETY: frameworks work in the primary context, and keep a stream alive while it is current.
                Executor::Cuda(unsafe { Stream::from_raw(gpu, self.stream) })
            }
        })
    }
}

fn runtime() -> Result<&'static Runtime> {
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime);
    }
    if std::env::var_os("WARPCELL_CELL").is_none_or(|cell| cell.is_empty())
        && let Some(packs) = DEFAULT_PACKS.get()
    {
        set_cell(packs)?;
    }
    let runtime = Runtime::system()?;
    Ok(RUNTIME.get_or_init(|| runtime))
}

/// Names the folder of packs to use unless WARPCELL_CELL is set.
#[pyfunction]
pub(crate) fn set_default_packs(folder: PathBuf) {
    DEFAULT_PACKS.get_or_init(|| folder);
}

/// Return how many threads a call on the CPU uses.
#[pyfunction]
pub(crate) fn get_num_threads() -> usize {
    warpcell::cpu::threads()
}

/// Set how many threads later calls on the CPU use, in the whole process. PyTorch's own count is separate.
///
/// Args:
///     threads: At least 1. At first it is the number of cores that the process may use.
#[pyfunction]
pub(crate) fn set_num_threads(threads: &Bound<'_, PyAny>) -> PyResult<()> {
    warpcell::cpu::set_threads(count("threads", Some(threads))?.unwrap_or(0)).map_err(exception)
}

/// XOR the bytes, on the CPU's threads. The benchmark times this for the read limit.
#[pyfunction]
pub(crate) fn read_bytes(py: Python<'_>, data: &[u8]) -> u8 {
    py.detach(|| warpcell::cpu::read_bytes(data))
}

/// Raise ValueError if a kernel has met a bad length, page number, slot or scale, and forget the fault.
///
/// A GPU reads those after the call has returned, so it skips the access and leaves the error here. This
/// does not wait for queued kernels, so it is cheap enough for every step; synchronise first to cover them.
///
/// Args:
///     device: A CUDA ordinal. By default, every GPU.
#[pyfunction]
#[pyo3(signature = (device=None))]
pub(crate) fn check_faults(device: Given<'_, '_>) -> PyResult<()> {
    let ordinal = count("device", device)?.map(u32::try_from).transpose();
    let ordinal = ordinal.map_err(|_| bad_value("device", "is too large"))?;
    // Until a GPU is used there is no fault, and no reason to start the driver.
    let Some(runtime) = RUNTIME.get() else { return Ok(()) };
    let check = |ordinal| warpcell::check_faults(runtime.gpu(ordinal)?);
    ordinal.map_or_else(|| (0..runtime.gpu_count()).try_for_each(check), check).map_err(exception)
}
