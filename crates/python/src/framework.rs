//! What DLPack does not give for each type of array; `warpcell/_frameworks.py` supplies it.

use std::sync::{Mutex, PoisonError};

use dlpark::python::consumer::exchange::ExchangeApi;
use pyo3::prelude::*;
use pyo3::types::PyType;

/// The fields of the Python class of this name.
#[derive(FromPyObject)]
pub(crate) struct Functions {
    pub(crate) export: Py<PyAny>,
    pub(crate) empty: Py<PyAny>,
    pub(crate) empty_like: Py<PyAny>,
    pub(crate) empty_f32: Py<PyAny>,
    pub(crate) current_stream: Py<PyAny>,
}

pub(crate) struct Framework {
    pub(crate) functions: Functions,
    /// Gives a view and the stream with no Python call, where the type has it.
    pub(crate) exchange: Option<ExchangeApi>,
}

// SAFETY: DLPack requires the exchange table to be constant, and to last as long as the process.
unsafe impl Sync for Framework {}

/// Every type met so far. A program has a handful, so a list is the fastest map.
static KNOWN: Mutex<Vec<(Py<PyType>, Option<&'static Framework>)>> = Mutex::new(Vec::new());

impl Framework {
    /// `None` if `value` is no array that we can take.
    pub(crate) fn of(value: &Bound<'_, PyAny>) -> PyResult<Option<&'static Self>> {
        // No Python code runs under this lock, so it cannot deadlock with the interpreter's.
        let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        let address = value.get_type_ptr().cast();
        if let Some(&(_, framework)) = known().iter().find(|(kind, _)| kind.as_ptr() == address) {
            return Ok(framework);
        }
        let kind = value.get_type();
        let functions = value.py().import("warpcell._frameworks")?.call_method1("functions_for", (&kind,))?;
        let framework = match functions.extract()? {
            Some(functions) => {
                let exchange = ExchangeApi::from_object(value.as_borrowed())?;
                Some(&*Box::leak(Box::new(Self { functions, exchange })))
            }
            None => None,
        };
        known().push((kind.unbind(), framework));
        Ok(framework)
    }
}
