//! Streams, and launching kernels on them.

use std::ffi::{c_uint, c_void};
use std::ops::Deref;
use std::ptr::{self, null_mut};

use cudarc::driver::sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
use cudarc::driver::sys::{CUlaunchAttribute, CUlaunchAttributeValue, CUlaunchConfig, CUstream_flags};
use warpcell_core::{Error, Result, require};

use crate::driver::Handle;
use crate::{Gpu, Kernel, Version};

/// The null handle and `CU_STREAM_LEGACY` both name the default stream.
pub(crate) const DEFAULT: Handle = 0;
const LEGACY: Handle = 1;
/// `CU_STREAM_PER_THREAD`: one handle for a different stream in each thread.
pub(crate) const PER_THREAD: Handle = 2;

/// Earlier drivers cannot put a dependent launch in a graph.
const DEPENDENT_LAUNCH_DRIVER: Version = Version { major: 12, minor: 3 };

/// The shape of a launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Launch {
    /// Blocks, along x. With none, nothing is launched.
    pub blocks: u32,
    /// Threads in a block, along x.
    pub threads: u32,
    /// Dynamic shared memory of a block. Above 48 KiB it must not pass the kernel's `SHARED_BYTES`.
    pub shared_bytes: u32,
    /// Lets the kernel start before the one ahead of it ends, where the GPU and driver can. The kernel must
    /// then run `griddepcontrol.wait` before it touches memory that earlier work uses.
    pub dependent: bool,
}

/// A stream of one GPU. It does not own the driver's handle.
#[derive(Debug, Clone, Copy)]
pub struct Stream {
    gpu: &'static Gpu,
    handle: Handle,
}

impl Stream {
    /// The GPU's default stream.
    pub fn default_of(gpu: &'static Gpu) -> Self {
        Self { gpu, handle: DEFAULT }
    }

    /// A `CUstream` or `cudaStream_t` that the caller owns.
    ///
    /// # Safety
    /// `handle` must be a stream of the GPU's primary context, or 0, 1 or 2 for a default stream, whenever
    /// the result is used.
    pub unsafe fn from_raw(gpu: &'static Gpu, handle: usize) -> Self {
        Self { gpu, handle: if handle == LEGACY { DEFAULT } else { handle } }
    }

    /// The GPU that it belongs to.
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// The driver's handle.
    pub fn handle(&self) -> usize {
        self.handle
    }

    /// Waits for the work queued on it.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is a live stream of the current context.
        Ok(unsafe { self.gpu.enter()?.cuStreamSynchronize(self.handle) }?)
    }

    /// Queues a kernel whose one parameter is `params`.
    ///
    /// # Safety
    /// `P` must have the layout of the kernel's parameter, and the kernel must be sound to run with these
    /// values and this shape when its turn comes.
    pub unsafe fn launch<P: Copy>(&self, kernel: &Kernel, launch: Launch, params: &P) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.launch_erased(kernel, launch, ptr::from_ref(params).cast_mut().cast()) }
    }

    unsafe fn launch_erased(&self, kernel: &Kernel, launch: Launch, mut params: *mut c_void) -> Result<()> {
        require!(
            ptr::eq(kernel.gpu, self.gpu),
            "stream",
            "is on {:?}, and the kernel on {:?}",
            self.gpu,
            kernel.gpu
        );
        if launch.blocks == 0 {
            return Ok(());
        }
        let function = kernel.function()?;
        let gpu = self.gpu.properties();
        let mut dependent = CUlaunchAttribute {
            id: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: CUlaunchAttributeValue { pad: [0; 64] },
        };
        dependent.value.programmaticStreamSerializationAllowed = 1;
        let config = CUlaunchConfig {
            gridDimX: launch.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            hStream: ptr::with_exposed_provenance_mut(self.handle),
            attrs: &mut dependent,
            numAttrs: (launch.dependent && gpu.sm >= 90 && gpu.driver >= DEPENDENT_LAUNCH_DRIVER).into(),
        };
        // SAFETY: the function and stream are the current context's, and the caller vouches for the rest.
        unsafe { self.gpu.enter()?.cuLaunchKernelEx(&config, function, &mut params, null_mut()) }
            .map_err(|failure| Error::Device(format!("kernel {}: {failure}", kernel.name())))?;
        kernel.note_launch();
        Ok(())
    }
}

/// A stream that does not wait for the default stream. It lasts as long as the process, so that copies of
/// its [`Stream`] stay valid; once dropped, it is handed out again.
#[derive(Debug)]
pub struct OwnedStream(Stream);

impl OwnedStream {
    /// An idle stream on `gpu`.
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let spare = crate::lock(&gpu.spare_streams).pop();
        let mut handle = spare.unwrap_or_default();
        if spare.is_none() {
            let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint;
            // SAFETY: it writes one handle.
            unsafe { gpu.enter_relaxed()?.cuStreamCreate(&mut handle, flags) }?;
        }
        Ok(Self(Stream { gpu, handle }))
    }

    /// The stream, to queue work on.
    pub fn stream(&self) -> Stream {
        self.0
    }
}

impl Deref for OwnedStream {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.0
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        if self.gpu.enter_relaxed().and_then(|_relaxed| self.synchronize()).is_ok() {
            crate::lock(&self.gpu.spare_streams).push(self.handle);
        }
    }
}
