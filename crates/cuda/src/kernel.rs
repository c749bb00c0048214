//! One kernel of a pack, loaded at its first launch.

use std::ffi::{CString, c_int};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::sys::CUresult;
use warpcell_core::Result;
use warpcell_pack::Entry;

use crate::driver::Handle;
use crate::{Gpu, get_or_try_init, packs};

/// A kernel on one GPU.
pub struct Kernel {
    pub(crate) gpu: &'static Gpu,
    entry: &'static Entry,
    function: OnceLock<Handle>,
    loading: Mutex<()>,
    launched: AtomicBool,
}

impl Kernel {
    pub(crate) fn new(gpu: &'static Gpu, entry: &'static Entry) -> Self {
        Self {
            gpu,
            entry,
            function: OnceLock::new(),
            loading: Mutex::new(()),
            launched: AtomicBool::new(false),
        }
    }

    /// The name of its entry point.
    pub fn name(&self) -> &'static str {
        &self.entry.name
    }

    /// The value of a macro that it was compiled with.
    pub fn define(&self, key: &str) -> Option<i64> {
        self.entry.defines.get(key).copied()
    }

    /// Whether this runtime has launched it.
    pub fn was_launched(&self) -> bool {
        self.launched.load(Ordering::Relaxed)
    }

    pub(crate) fn note_launch(&self) {
        self.launched.store(true, Ordering::Relaxed);
    }

    pub(crate) fn interface(&self) -> u64 {
        self.entry.interface
    }

    #[inline]
    pub(crate) fn function(&self) -> Result<Handle> {
        get_or_try_init(&self.function, &self.loading, || self.load()).copied()
    }

    #[cold]
    fn load(&self) -> Result<Handle> {
        let driver = self.gpu.enter_relaxed()?;
        let (mut module, mut function) = (0, 0);
        // SAFETY: a pack is only read if its checksum holds and each image is of its kind, which is this driver's.
        match unsafe { driver.cuModuleLoadData(&mut module, self.entry.code.as_ptr().cast()) } {
            Err(failure)
                if failure.is(CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU)
                    || failure.is(CUresult::CUDA_ERROR_INVALID_IMAGE) =>
            {
                let reason = format!("the driver refuses {}: {failure}", self.gpu.pack()?.name());
                return Err(packs::refusal(self.gpu.properties(), &reason));
            }
            loaded => loaded?,
        }
        let name = CString::new(self.name()).unwrap_or_default();
        // SAFETY: the module is loaded, and the name is a C string.
        unsafe { driver.cuModuleGetFunction(&mut function, module, name.as_ptr()) }?;
        if let Some(bytes) = self.define("SHARED_BYTES") {
            let attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function is loaded.
            unsafe { driver.cuFuncSetAttribute(function, attribute, bytes as c_int) }?;
        }
        Ok(function)
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
