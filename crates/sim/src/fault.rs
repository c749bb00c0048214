//! Driver status codes, and the report that goes with one.

use std::ffi::CStr;

macro_rules! statuses {
    ($($variant:ident = $code:literal, $name:literal;)*) => {
        /// The `CUresult` codes that the simulator returns.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        pub enum Status {
            $(#[doc = concat!("`CUresult` ", $code, ".")] $variant = $code,)*
        }

        impl Status {
            pub(crate) fn name_of(code: u32) -> Option<&'static CStr> {
                match code {
                    $($code => Some($name),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    Success = 0, c"CUDA_SUCCESS";
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE";
    InvalidImage = 200, c"CUDA_ERROR_INVALID_IMAGE";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT";
    NoBinaryForGpu = 209, c"CUDA_ERROR_NO_BINARY_FOR_GPU";
    InvalidPtx = 218, c"CUDA_ERROR_INVALID_PTX";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE";
    IllegalState = 401, c"CUDA_ERROR_ILLEGAL_STATE";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS";
    LaunchTimeout = 702, c"CUDA_ERROR_LAUNCH_TIMEOUT";
    IllegalInstruction = 715, c"CUDA_ERROR_ILLEGAL_INSTRUCTION";
    MisalignedAddress = 716, c"CUDA_ERROR_MISALIGNED_ADDRESS";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED";
    CaptureUnsupported = 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED";
    CaptureInvalidated = 901, c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED";
    CaptureImplicit = 906, c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT";
    CaptureWrongThread = 908, c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD";
    Unknown = 999, c"CUDA_ERROR_UNKNOWN";
}

#[derive(Debug)]
pub(crate) struct Report {
    pub status: Status,
    pub message: String,
    /// The lane at fault, where one stands out.
    pub lane: Option<usize>,
    /// The step that made the earlier access of a race.
    pub earlier_step: Option<usize>,
}

/// Boxed, so that a step's result fits in registers.
pub(crate) type Fault = Box<Report>;
pub(crate) type Result<T> = std::result::Result<T, Fault>;

impl Report {
    #[cold]
    pub fn boxed(status: Status, message: std::fmt::Arguments) -> Fault {
        Box::new(Self { status, message: message.to_string(), lane: None, earlier_step: None })
    }

    /// Names a lane, unless one is named already.
    pub fn in_lane(mut self: Box<Self>, lane: usize) -> Fault {
        self.lane.get_or_insert(lane);
        self
    }
}

macro_rules! fault {
    ($status:ident, $($message:tt)*) => {
        $crate::fault::Report::boxed($crate::fault::Status::$status, format_args!($($message)*))
    };
}

macro_rules! ensure {
    ($condition:expr, $status:ident, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::fault::fault!($status, $($message)*));
        }
    };
}

pub(crate) use {ensure, fault};
