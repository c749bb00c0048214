//! The driver's entry points, resolved from one library handle.
//!
//! cudarc supplies the types and constants. Its loader is not used: it prefers `libcuda.so`, which is often a
//! stub, panics when a symbol is missing, and holds one driver a process.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt;
use std::path::{Path, PathBuf};
use std::ptr::null;

use cudarc::driver::sys::{CUdevice_attribute, CUfunction_attribute, CUlaunchConfig, CUresult};
use libloading::Library;
use warpcell_core::{Error, Result};

/// A context, stream, module, function, event, graph or user object. All are opaque pointers.
pub(crate) type Handle = usize;

/// The oldest driver that has every call below.
pub(crate) const OLDEST: Version = Version { major: 11, minor: 8 };

/// The newest CUDA that a driver supports.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    /// 12 in 12.4.
    pub major: u32,
    /// 4 in 12.4.
    pub minor: u32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// A failed call. The status stays an integer, as a newer driver may return one that no enum here lists.
#[derive(Debug)]
pub(crate) struct Failure {
    status: c_int,
    message: String,
}

impl Failure {
    pub fn is(&self, status: CUresult) -> bool {
        self.status == status as c_int
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Device(failure.message)
    }
}

pub(crate) struct Driver {
    pub path: PathBuf,
    pub version: Version,
    entries: Entries,
    error_name: Option<unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int>,
    /// Only the simulator has it.
    last_fault: Option<unsafe extern "C" fn() -> *const c_char>,
    _library: Library,
}

macro_rules! entry_points {
    ($($name:ident($($argument:ident: $type:ty),*);)+) => {
        #[allow(non_snake_case)]
        struct Entries {
            $($name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)+
        }

        impl Entries {
            fn resolve(library: &Library) -> Self {
                // SAFETY: each signature is the one that cuda.h gives its symbol.
                unsafe { Self { $($name: symbol(library, stringify!($name)),)+ } }
            }
        }

        #[allow(non_snake_case)]
        impl Driver {$(
            #[inline]
            pub unsafe fn $name(&self, $($argument: $type),*) -> Result<(), Failure> {
                // SAFETY: the caller keeps the call's own rules, and `self` keeps the library loaded.
                match self.entries.$name.map(|entry| unsafe { entry($($argument),*) }) {
                    Some(0) => Ok(()),
                    status => Err(self.failure(stringify!($name), status)),
                }
            }
        )+}
    };
}

entry_points! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, length: c_int, device: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: c_int);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
    cuCtxGetCurrent(context: *mut Handle);
    cuCtxSetCurrent(context: Handle);
    cuCtxSynchronize();
    cuModuleLoadData(module: *mut Handle, image: *const c_void);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    cuFuncSetAttribute(function: Handle, attribute: CUfunction_attribute, value: c_int);
    cuLaunchKernelEx(config: *const CUlaunchConfig, function: Handle, params: *mut *mut c_void, extra: *mut *mut c_void);
    cuMemAlloc_v2(address: *mut u64, bytes: usize);
    cuMemFree_v2(address: u64);
    cuMemHostAlloc(host: *mut *mut c_void, bytes: usize, flags: c_uint);
    cuMemHostGetDevicePointer_v2(address: *mut u64, host: *mut c_void, flags: c_uint);
    cuMemcpyHtoD_v2(to: u64, from: *const c_void, bytes: usize);
    cuMemcpyDtoH_v2(to: *mut c_void, from: u64, bytes: usize);
    cuMemcpyDtoD_v2(to: u64, from: u64, bytes: usize);
    cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: Handle);
    cuStreamCreate(stream: *mut Handle, flags: c_uint);
    cuStreamSynchronize(stream: Handle);
    cuStreamBeginCapture_v2(stream: Handle, mode: c_uint);
    cuStreamEndCapture(stream: Handle, graph: *mut Handle);
    cuStreamGetCaptureInfo_v2(stream: Handle, status: *mut c_uint, id: *mut u64, graph: *mut Handle, nodes: *mut *const Handle, count: *mut usize);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);
    cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
    cuGraphLaunch(executable: Handle, stream: Handle);
    cuGraphExecDestroy(executable: Handle);
    cuGraphDestroy(graph: Handle);
    cuUserObjectCreate(object: *mut Handle, data: *mut c_void, destroy: unsafe extern "C" fn(*mut c_void), references: c_uint, flags: c_uint);
    cuUserObjectRelease(object: Handle, references: c_uint);
    cuGraphRetainUserObject(graph: Handle, object: Handle, references: c_uint, flags: c_uint);
    cuEventCreate(event: *mut Handle, flags: c_uint);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventSynchronize(event: Handle);
    cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle);
    cuEventDestroy_v2(event: Handle);
    warpcell_sim_configure(sm: u32, multiprocessors: u32, devices: u32, seed: u64);
}

/// # Safety
/// `F` must be the symbol's type, and must not be called once `library` is gone.
unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Option<F> {
    // SAFETY: passed on to the caller.
    unsafe { library.get::<F>(name) }.ok().map(|symbol| *symbol)
}

impl Driver {
    /// Opens a library without starting CUDA. The error is the reason that it is no driver.
    pub fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: the path names a CUDA driver, whose initialisers have no preconditions.
        let library = unsafe { Library::new(path) }.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error).to_string();
            cause.strip_prefix(&format!("{}: ", path.display())).unwrap_or(&cause).to_owned()
        })?;
        let mut driver = Self {
            path: path.to_owned(),
            version: Version::default(),
            entries: Entries::resolve(&library),
            // SAFETY: this is the signature in cuda.h.
            error_name: unsafe { symbol(&library, "cuGetErrorName") },
            // SAFETY: this is the simulator's signature.
            last_fault: unsafe { symbol(&library, "warpcell_sim_last_fault") },
            _library: library,
        };
        let mut version = 0;
        // SAFETY: the call needs no initialisation, and writes one integer.
        match unsafe { driver.cuDriverGetVersion(&mut version) } {
            Ok(()) => {
                driver.version = Version { major: version as u32 / 1000, minor: version as u32 % 1000 / 10 }
            }
            Err(failure) if failure.is(CUresult::CUDA_ERROR_STUB_LIBRARY) => {
                return Err("a link-time stub, not a driver".into());
            }
            Err(failure) => return Err(failure.message),
        }
        Ok(driver)
    }

    pub fn is_simulator(&self) -> bool {
        self.last_fault.is_some()
    }

    #[cold]
    fn failure(&self, call: &str, status: Option<c_int>) -> Failure {
        let Some(status) = status else {
            let message = format!("{} has no {call}", self.path.display());
            return Failure { status: CUresult::CUDA_ERROR_NOT_FOUND as c_int, message };
        };
        let text = |pointer: *const c_char| {
            // SAFETY: both calls below give null or a C string that lasts until this thread's next call.
            (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
        };
        // SAFETY: it takes no arguments.
        let report = self.last_fault.and_then(|last_fault| text(unsafe { last_fault() }));
        let mut name = null();
        if let Some(error_name) = self.error_name {
            // SAFETY: it takes any integer, and writes one pointer.
            unsafe { error_name(status, &mut name) };
        }
        let name = text(name).unwrap_or_else(|| format!("status {status}"));
        let report = report.map(|report| format!(": {report}")).unwrap_or_default();
        Failure { status, message: format!("{call} failed with {name}{report}") }
    }
}
