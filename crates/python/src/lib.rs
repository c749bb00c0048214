//! `warpcell._native`: the Rust API as Python functions over DLPack.

mod arrays;
mod attention;
mod device;
mod framework;
mod scalars;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use warpcell::Error;

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::attention::{append_kv, decode_attention, merge_states};
    #[pymodule_export]
    use crate::device::{check_faults, get_num_threads, read_bytes, set_default_packs, set_num_threads};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

fn exception(error: Error) -> PyErr {
    match error {
        Error::Argument { .. } => PyValueError::new_err(error.to_string()),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}

#[cold]
fn bad_value(name: &'static str, reason: impl Into<String>) -> PyErr {
    exception(Error::argument(name, reason))
}

#[cold]
fn bad_type(name: &str, value: &Bound<'_, PyAny>, expected: &str) -> PyErr {
    match value.get_type().fully_qualified_name() {
        Ok(kind) => pyo3::exceptions::PyTypeError::new_err(format!("{name}: must be {expected}, not {kind}")),
        Err(error) => error,
    }
}
