//! Python arrays as tensor views, with no copy and no wait.

use std::cell::{OnceCell, RefCell};

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType};
use dlpark::python::{ImportedDlpack, from_dlpack};
use dlpark::{DlpackFlags, TensorRef};
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};
use warpcell::{DType, Device, Error, MAX_RANK, Result, Tensor};

use crate::device::Place;
use crate::framework::{Framework, Functions};
use crate::{bad_type, bad_value, exception};

/// The arrays of one call. The first that it views decides where the call runs.
#[derive(Default)]
pub(crate) struct Arrays {
    /// Exports, which own the memory that their views point to.
    exports: RefCell<Vec<ImportedDlpack>>,
    place: OnceCell<Place>,
}

impl Arrays {
    pub(crate) fn view<'a>(
        &'a self,
        name: &'static str,
        array: &'a Bound<'_, PyAny>,
    ) -> PyResult<Tensor<'a>> {
        let framework = framework(name, array)?;
        let unreadable = |cause: PyErr| {
            let error =
                bad_value(name, format!("cannot be read through DLPack: {}", cause.value(array.py())));
            error.set_cause(array.py(), Some(cause));
            error
        };
        let malformed = |error| Error::argument(name, format!("is no valid DLPack tensor: {error}"));
        if let Some(exchange) = &framework.exchange {
            let view = exchange.with_tensor_view_no_sync(array.as_borrowed(), |raw, stream| {
                // SAFETY: the shape and strides last as long as this closure, and `array` owns the memory.
                let view = unsafe { tensor(name, &TensorRef::from_raw(raw).map_err(malformed)?, true) }?;
                self.place
                    .get_or_init(|| Place { device: view.device(), stream: stream.expose_provenance() });
                Ok(view)
            });
            return view.map_err(unreadable)?.map_err(exception);
        }
        let capsule = framework.functions.export.bind(array.py()).call1((array,)).map_err(unreadable)?;
        let export = from_dlpack(capsule.as_borrowed(), None, None).map_err(unreadable)?;
        let writable = !export.flags().contains(DlpackFlags::READ_ONLY);
        let described = export.validate().map_err(malformed).map_err(exception)?;
        // SAFETY: `self` keeps the export, which owns the memory.
        let view = unsafe { tensor(name, &described, writable) }.map_err(exception)?;
        self.exports.borrow_mut().push(export);
        if self.place.get().is_none() {
            let stream = match view.device() {
                Device::Cpu => 0,
                Device::Cuda(_) => {
                    framework.functions.current_stream.bind(array.py()).call1((array,))?.extract()?
                }
            };
            self.place.get_or_init(|| Place { device: view.device(), stream });
        }
        Ok(view)
    }

    pub(crate) fn optional<'a>(
        &'a self,
        name: &'static str,
        array: Option<&'a Bound<'_, PyAny>>,
    ) -> PyResult<Option<Tensor<'a>>> {
        array.map(|array| self.view(name, array)).transpose()
    }

    pub(crate) fn place(&self) -> Place {
        self.place.get().copied().unwrap_or(Place { device: Device::Cpu, stream: 0 })
    }
}

/// An input whose kind and device the outputs take.
///
/// DLPack's exchange table has an allocator too, but PyTorch takes its results for foreign memory, on which
/// `record_stream` silently does nothing.
pub(crate) struct Model<'a, 'py> {
    array: &'a Bound<'py, PyAny>,
    view: &'a Tensor<'a>,
    functions: &'static Functions,
}

impl<'a, 'py> Model<'a, 'py> {
    pub(crate) fn new(
        name: &'static str,
        array: &'a Bound<'py, PyAny>,
        view: &'a Tensor<'a>,
    ) -> PyResult<Self> {
        Ok(Self { array, view, functions: &framework(name, array)?.functions })
    }

    /// A new row-major array of its dtype, shaped `rows` and then `dim`.
    pub(crate) fn empty(&self, rows: &[usize], dim: usize) -> PyResult<Bound<'py, PyAny>> {
        if self.view.shape().split_last() == Some((&dim, rows)) && self.is_row_major() {
            return self.functions.empty_like.bind(self.array.py()).call1((self.array,));
        }
        self.call(&self.functions.empty, &[rows, &[dim]].concat())
    }

    pub(crate) fn empty_f32(&self, shape: &[usize]) -> PyResult<Bound<'py, PyAny>> {
        self.call(&self.functions.empty_f32, shape)
    }

    fn is_row_major(&self) -> bool {
        let mut axes = self.view.shape().iter().zip(self.view.strides()).rev();
        axes.try_fold(1, |step, (&size, &stride)| (size == 1 || stride == step).then(|| step * size))
            .is_some()
    }

    fn call(&self, function: &Py<PyAny>, shape: &[usize]) -> PyResult<Bound<'py, PyAny>> {
        let py = self.array.py();
        let mut arguments = Vec::with_capacity(1 + shape.len());
        arguments.push(self.array.clone());
        arguments.extend(shape.iter().map(|&size| PyInt::new(py, size).into_any()));
        function.bind(py).call1(PyTuple::new(py, arguments)?)
    }
}

fn framework(name: &'static str, array: &Bound<'_, PyAny>) -> PyResult<&'static Framework> {
    Framework::of(array)?.ok_or_else(|| bad_type(name, array, "a PyTorch tensor or a NumPy array"))
}

/// # Safety
/// The memory that `described` points to must last for `'a`.
unsafe fn tensor<'a>(name: &'static str, described: &TensorRef<'_>, writable: bool) -> Result<Tensor<'a>> {
    let (dtype, device, rank) =
        (dtype(name, described.dtype())?, device(name, described.device())?, described.ndim());
    if rank > MAX_RANK {
        return Err(Error::argument(name, format!("has {rank} axes; the limit is {MAX_RANK}")));
    }
    let (mut shape, mut strides) = ([0; MAX_RANK], [0; MAX_RANK]);
    for (axis, &size) in described.shape().iter().enumerate() {
        let stride = described.strides().map_or(0, |strides| strides[axis]);
        if stride < 0 && size > 1 {
            return Err(Error::argument(name, format!("has a negative stride on axis {axis}; pass a copy")));
        }
        (shape[axis], strides[axis]) = (size as usize, stride.max(0) as usize);
    }
    let data = described.data_ptr().cast::<u8>().cast_mut().wrapping_add(described.byte_offset() as usize);
    let strides = described.strides().map(|_| &strides[..rank]);
    // SAFETY: the framework describes its own memory. As with its own operators, it is for the program not to
    // change an array from another thread, and for its allocator to keep one until its stream is done with it.
    unsafe { Tensor::from_raw(data, dtype, device, &shape[..rank], strides, writable) }
        .map_err(|error| Error::argument(name, error.to_string()))
}

fn dtype(name: &'static str, DLDataType { code, bits, lanes }: DLDataType) -> Result<DType> {
    Ok(match (code, bits, lanes) {
        (DLDataTypeCode::BFLOAT, 16, 1) => DType::BF16,
        (DLDataTypeCode::FLOAT, 16, 1) => DType::F16,
        (DLDataTypeCode::FLOAT, 32, 1) => DType::F32,
        (DLDataTypeCode::FLOAT8_E4M3FN, 8, 1) => DType::F8E4M3,
        (DLDataTypeCode::INT, 8, 1) => DType::I8,
        (DLDataTypeCode::INT, 32, 1) => DType::I32,
        (DLDataTypeCode::INT, 64, 1) => DType::I64,
        (DLDataTypeCode::UINT, 8, 1) => DType::U8,
        _ => {
            let given = match code {
                DLDataTypeCode::INT => format!("int{bits}"),
                DLDataTypeCode::UINT => format!("uint{bits}"),
                DLDataTypeCode::FLOAT => format!("float{bits}"),
                DLDataTypeCode::BOOL => "bool".into(),
                DLDataTypeCode::FLOAT8_E5M2 => "float8_e5m2".into(),
                DLDataTypeCode(code) => format!("of DLPack's type {code}, with {bits} bits"),
            };
            let known = "float32, float16, bfloat16, float8_e4m3fn, int8, uint8, int32 and int64";
            return Err(Error::argument(name, format!("is {given}, but warpcell has only {known}")));
        }
    })
}

fn device(name: &'static str, DLDevice { device_type, device_id }: DLDevice) -> Result<Device> {
    match (device_type, u32::try_from(device_id)) {
        (DLDeviceType::CPU | DLDeviceType::CUDAHOST, _) => Ok(Device::Cpu),
        (DLDeviceType::CUDA, Ok(ordinal)) => Ok(Device::Cuda(ordinal)),
        (DLDeviceType(kind), _) => {
            Err(Error::argument(name, format!("is on DLPack's device type {kind}, not the CPU or CUDA")))
        }
    }
}
