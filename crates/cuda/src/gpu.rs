//! One GPU: its properties, its primary context, its kernels and its fault flags.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_uint};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, OnceLock};
use std::{array, fmt};

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUstreamCaptureMode};
use warpcell_core::{Device, Error, Result};
use warpcell_pack::{Kind, Pack};

use crate::driver::{Driver, Handle, OLDEST};
use crate::scratch::Pool;
use crate::{Kernel, Runtime, Version, get_or_try_init, packs};

/// How many fault codes kernels can report.
pub const FAULT_CODES: usize = 8;

/// What a launch is planned from.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Properties {
    /// The product's name.
    pub name: String,
    /// The compute capability, such as 90.
    pub sm: u32,
    /// How many multiprocessors it has.
    pub multiprocessors: u32,
    /// The most shared memory that one block can have.
    pub max_shared_bytes: u32,
    /// The shared memory of one multiprocessor.
    pub multiprocessor_shared_bytes: u32,
    /// The size of the L2 cache.
    pub l2_bytes: usize,
    /// The size of the device's memory.
    pub memory_bytes: usize,
    /// The newest CUDA that the driver supports.
    pub driver: Version,
}

/// One GPU of a [`Runtime`].
pub struct Gpu {
    runtime: &'static Runtime,
    ordinal: u32,
    device: c_int,
    properties: Properties,
    context: OnceLock<Handle>,
    faults: OnceLock<Faults>,
    code: OnceLock<Code>,
    starting: Mutex<()>,
    pub(crate) scratch: Pool,
    pub(crate) spare_streams: Mutex<Vec<Handle>>,
}

/// Pinned host memory that kernels write to, so reading it needs no copy and no wait.
struct Faults {
    words: &'static [AtomicU32; FAULT_CODES],
    address: u64,
}

struct Code {
    pack: &'static Pack,
    kernels: BTreeMap<&'static str, Kernel>,
}

impl Gpu {
    pub(crate) fn open(runtime: &'static Runtime, ordinal: u32) -> Result<Self> {
        let driver = runtime.driver;
        let (mut device, mut name, mut memory_bytes) = (0, [0u8; 256], 0);
        // SAFETY: each call writes only to the variable that it is given, and the name keeps its last NUL.
        unsafe {
            driver.cuDeviceGet(&mut device, ordinal as c_int)?;
            driver.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device)?;
            driver.cuDeviceTotalMem_v2(&mut memory_bytes, device)?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            unsafe { driver.cuDeviceGetAttribute(&mut value, attribute, device) }.map(|()| value as u32)
        };
        let properties = Properties {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            sm: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            max_shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            multiprocessor_shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
            l2_bytes: attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
            memory_bytes,
            driver: driver.version,
        };
        if driver.version < OLDEST {
            let reason = format!("the driver is too old; install one for CUDA {OLDEST} or later");
            return Err(packs::refusal(&properties, &reason));
        }
        Ok(Self {
            runtime,
            ordinal,
            device,
            properties,
            context: OnceLock::new(),
            faults: OnceLock::new(),
            code: OnceLock::new(),
            starting: Mutex::new(()),
            scratch: Pool::default(),
            spare_streams: Mutex::default(),
        })
    }

    /// The runtime that it belongs to.
    pub fn runtime(&self) -> &'static Runtime {
        self.runtime
    }

    /// The device that its tensors name.
    pub fn device(&self) -> Device {
        Device::Cuda(self.ordinal)
    }

    /// Its name, sizes and limits.
    pub fn properties(&self) -> &Properties {
        &self.properties
    }

    /// The pack that it runs. If there is none, the error names the cell to build.
    pub fn pack(&'static self) -> Result<&'static Pack> {
        Ok(self.code()?.pack)
    }

    /// The kernel with this name, or `None` if the pack has none. `interface` is the hash of the
    /// `interface.h` that the caller's parameter structs follow.
    pub fn kernel(&'static self, name: &str, interface: u64) -> Result<Option<&'static Kernel>> {
        let code = self.code()?;
        let kernel = code.kernels.get(name);
        if kernel.is_some_and(|kernel| kernel.interface() != interface) {
            return Err(Error::Unavailable(format!(
                "kernel {name} of pack {} has another interface than this library: take both from one build",
                code.pack.name()
            )));
        }
        Ok(kernel)
    }

    /// Every kernel in its pack, by name.
    pub fn kernels(&'static self) -> Result<impl Iterator<Item = &'static Kernel>> {
        Ok(self.code()?.kernels.values())
    }

    fn code(&'static self) -> Result<&'static Code> {
        get_or_try_init(&self.code, &self.starting, || {
            let kind = if self.runtime.is_simulator() { Kind::Ptx } else { Kind::Cubin };
            let pack: &Pack =
                Box::leak(Box::new(packs::choose(self.runtime.packs(), kind, &self.properties)?));
            let kernels = pack.kernels.iter().map(|entry| (entry.name.as_str(), Kernel::new(self, entry)));
            Ok(Code { pack, kernels: kernels.collect() })
        })
    }

    /// The device address of [`FAULT_CODES`] words. A kernel reports a bad argument by storing 1 in one.
    pub fn fault_address(&self) -> Result<u64> {
        if let Some(faults) = self.faults.get() {
            return Ok(faults.address);
        }
        let driver = self.enter_relaxed()?;
        let faults = get_or_try_init(&self.faults, &self.starting, || {
            let (mut host, mut address) = (null_mut(), 0);
            let flags = CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE;
            // SAFETY: the allocation is page-aligned, holds the words, is set before it is shared, and is never freed.
            unsafe {
                driver.cuMemHostAlloc(&mut host, size_of::<[u32; FAULT_CODES]>(), flags)?;
                driver.cuMemHostGetDevicePointer_v2(&mut address, host, 0)?;
                let words = host.cast::<[AtomicU32; FAULT_CODES]>();
                words.write(array::from_fn(|_| AtomicU32::new(0)));
                Ok(Faults { words: &*words, address })
            }
        })?;
        Ok(faults.address)
    }

    /// The fault codes reported since the last call, a bit each. It does not wait for queued kernels.
    pub fn take_faults(&self) -> u32 {
        let words = self.faults.get().into_iter().flat_map(|faults| faults.words).enumerate();
        words.map(|(code, word)| u32::from(word.swap(0, Ordering::Relaxed) != 0) << code).sum()
    }

    /// Waits for the work on all of its streams.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the context is current.
        Ok(unsafe { self.enter()?.cuCtxSynchronize() }?)
    }

    /// Makes the primary context current until the result is dropped.
    #[inline]
    pub(crate) fn enter(&self) -> Result<Entered> {
        let driver = self.runtime.driver;
        let context = *get_or_try_init(&self.context, &self.starting, || {
            let mut context = 0;
            // SAFETY: it writes one handle.
            unsafe { driver.cuDevicePrimaryCtxRetain(&mut context, self.device) }?;
            Ok(context)
        })?;
        let mut entered = Entered { driver, context: None, capture_mode: None, on_thread: PhantomData };
        let mut current = 0;
        // SAFETY: it writes one handle.
        unsafe { driver.cuCtxGetCurrent(&mut current) }?;
        if current != context {
            // SAFETY: the context is retained for good.
            unsafe { driver.cuCtxSetCurrent(context) }?;
            entered.context = Some(current);
        }
        Ok(entered)
    }

    /// As [`Self::enter`], and lets this thread allocate and load code while any stream is being captured.
    pub(crate) fn enter_relaxed(&self) -> Result<Entered> {
        let mut entered = self.enter()?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;
        // SAFETY: it exchanges one integer.
        unsafe { entered.cuThreadExchangeStreamCaptureMode(&mut mode) }?;
        entered.capture_mode = Some(mode);
        Ok(entered)
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.device(), self.properties.name)
    }
}

/// The driver with a GPU's context current. It holds what to put back.
pub(crate) struct Entered {
    driver: &'static Driver,
    context: Option<Handle>,
    capture_mode: Option<c_uint>,
    on_thread: PhantomData<*const ()>,
}

impl std::ops::Deref for Entered {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.driver
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(mut mode) = self.capture_mode {
            // SAFETY: the driver gave this mode.
            let _ = unsafe { self.driver.cuThreadExchangeStreamCaptureMode(&mut mode) };
        }
        if let Some(context) = self.context {
            // SAFETY: it was this thread's context, or null.
            let _ = unsafe { self.driver.cuCtxSetCurrent(context) };
        }
    }
}
