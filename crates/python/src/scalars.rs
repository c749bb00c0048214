//! Numbers and flags, with errors that name the argument.

use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;

use crate::framework::Framework;
use crate::{bad_type, bad_value};

/// A keyword argument, absent if it was left out or `None`.
pub(crate) type Given<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

pub(crate) fn real(name: &'static str, value: Given<'_, '_>) -> PyResult<Option<f32>> {
    scalar(name, value, "a float", |value| value.extract())
}

pub(crate) fn count(name: &'static str, value: Given<'_, '_>) -> PyResult<Option<usize>> {
    scalar(name, value, "an int", |value| value.extract())
}

pub(crate) fn flag(name: &'static str, value: Given<'_, '_>) -> PyResult<bool> {
    Ok(scalar(name, value, "a bool", |value| value.extract())?.unwrap_or(false))
}

fn scalar<T>(
    name: &'static str,
    value: Given<'_, '_>,
    expected: &str,
    extract: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>,
) -> PyResult<Option<T>> {
    let Some(value) = value else { return Ok(None) };
    // A one-element tensor would convert, but only by waiting for its GPU.
    if Framework::of(value)?.is_some() {
        return Err(bad_type(name, value, expected));
    }
    extract(value).map(Some).map_err(|error| {
        if error.is_instance_of::<PyOverflowError>(value.py()) {
            bad_value(name, format!("is {value}, which is negative or too large"))
        } else {
            bad_type(name, value, expected)
        }
    })
}
