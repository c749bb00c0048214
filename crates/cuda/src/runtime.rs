//! A driver with the packs that it runs.

use std::fs::File;
use std::io;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use cudarc::driver::sys::CUresult;
use warpcell_core::{Error, Result, require};

use crate::driver::Driver;
use crate::{Gpu, Version, lock, search};

static SYSTEM: OnceLock<&'static Runtime> = OnceLock::new();
/// What [`set_cell`] named. Its lock is held while the system's runtime opens.
static CELL: Mutex<Option<PathBuf>> = Mutex::new(None);

/// Names the cell's tree, or the folder of packs, that [`Runtime::system`] uses. It overrides `WARPCELL_CELL`,
/// and must come before the first use of a GPU.
pub fn set_cell(path: impl AsRef<Path>) -> Result<()> {
    let path = absolute(path.as_ref());
    let mut cell = lock(&CELL);
    let unchanged = SYSTEM.get().is_none_or(|system| system.packs() == Some(&path));
    require!(unchanged, "cell", "cannot change to {} once a GPU is in use", path.display());
    *cell = Some(path);
    Ok(())
}

/// The cell's tree, or the folder of packs, that [`Runtime::system`] uses. It makes no driver call.
pub fn cell() -> Option<PathBuf> {
    lock(&CELL).clone().or_else(search::system_cell)
}

/// Packs are read at the first launch, and by then the working folder may have changed.
fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}

/// A started driver, its GPUs, and the place of their kernel packs.
pub struct Runtime {
    pub(crate) driver: &'static Driver,
    packs: Option<PathBuf>,
    gpus: Vec<OnceLock<Gpu>>,
    opening: Mutex<()>,
}

impl Runtime {
    /// The machine's driver, or the one that `WARPCELL_DRIVER` names. Packs come from [`set_cell`], else
    /// `WARPCELL_CELL`, else the cell that this code is installed in.
    pub fn system() -> Result<&'static Self> {
        if let Some(system) = SYSTEM.get() {
            return Ok(system);
        }
        let cell = lock(&CELL);
        if let Some(system) = SYSTEM.get() {
            return Ok(system);
        }
        let packs = cell.clone().or_else(search::system_cell);
        let system = Self::start(search::system_driver()?, packs.as_deref())?;
        Ok(SYSTEM.get_or_init(|| system))
    }

    /// The driver at a path. `packs` is a cell's tree, a folder of packs, or one pack.
    pub fn open(driver: &Path, packs: &Path) -> Result<&'static Self> {
        Self::start(search::first_driver([absolute(driver)], "Name a libcuda.so.1.")?, Some(packs))
    }

    /// A private instance of the simulator at `library`, posing as `devices` GPUs of one SM, and running the
    /// PTX packs at `packs`. With 0 `multiprocessors` it has as many as the real chip.
    pub fn simulator(
        library: &Path,
        packs: &Path,
        sm: u32,
        multiprocessors: u32,
        devices: u32,
        seed: u64,
    ) -> Result<&'static Self> {
        let driver =
            private_copy(library).map_err(|error| error.to_string()).and_then(|copy| Driver::open(&copy));
        let mut driver = driver.map_err(|reason| {
            Error::Unavailable(format!("cannot open the simulator {}: {reason}", library.display()))
        })?;
        driver.path = library.to_owned();
        // SAFETY: it takes only numbers.
        unsafe { driver.warpcell_sim_configure(sm, multiprocessors, devices, seed) }?;
        Self::start(driver, Some(packs))
    }

    /// Changes the order in which a simulator runs blocks and warps.
    pub fn reseed(&'static self, seed: u64) -> Result<()> {
        let gpu = self.gpu(0)?.properties();
        // SAFETY: it takes only numbers.
        Ok(unsafe {
            self.driver.warpcell_sim_configure(gpu.sm, gpu.multiprocessors, self.gpu_count(), seed)
        }?)
    }

    /// The same driver and memory, with other packs.
    pub fn with_packs(&self, packs: &Path) -> &'static Self {
        Self::leak(self.driver, Some(packs), self.gpus.len())
    }

    fn start(driver: Driver, packs: Option<&Path>) -> Result<&'static Self> {
        // A driver that has been started may have threads, so it is never unloaded.
        let driver = Box::leak(Box::new(driver));
        let mut count = 0;
        // SAFETY: the calls have no preconditions but their order, and write one integer.
        let started = unsafe { driver.cuInit(0).and_then(|()| driver.cuDeviceGetCount(&mut count)) };
        started.map_err(|failure| {
            let advice = if failure.is(CUresult::CUDA_ERROR_NO_DEVICE) {
                ". It sees no GPU: check CUDA_VISIBLE_DEVICES, or use the CPU device."
            } else if failure.is(CUresult::CUDA_ERROR_NOT_INITIALIZED) {
                ". A forked process cannot use CUDA if its parent has: start it with spawn."
            } else {
                ""
            };
            let Driver { path, version, .. } = &driver;
            Error::Unavailable(format!(
                "cannot start {} (driver for CUDA {version}): {failure}{advice}",
                path.display()
            ))
        })?;
        Ok(Self::leak(driver, packs, count as usize))
    }

    fn leak(driver: &'static Driver, packs: Option<&Path>, count: usize) -> &'static Self {
        let gpus = (0..count).map(|_| OnceLock::new()).collect();
        Box::leak(Box::new(Self { driver, packs: packs.map(absolute), gpus, opening: Mutex::new(()) }))
    }

    /// The GPU with this ordinal. No context is made on it until it is used.
    pub fn gpu(&'static self, ordinal: u32) -> Result<&'static Gpu> {
        let Some(slot) = self.gpus.get(ordinal as usize) else {
            let reason =
                format!("there is no cuda:{ordinal}; the driver's count of GPUs is {}", self.gpus.len());
            return Err(Error::argument("device", reason));
        };
        crate::get_or_try_init(slot, &self.opening, || Gpu::open(self, ordinal))
    }

    /// How many GPUs the driver sees.
    pub fn gpu_count(&self) -> u32 {
        self.gpus.len() as u32
    }

    /// The name or path that the driver was opened by.
    pub fn driver_path(&self) -> &Path {
        &self.driver.path
    }

    /// The newest CUDA that the driver supports.
    pub fn driver_version(&self) -> Version {
        self.driver.version
    }

    /// Where the packs are, if a place is known.
    pub fn packs(&self) -> Option<&Path> {
        self.packs.as_deref()
    }

    /// Whether the driver is the simulator.
    pub fn is_simulator(&self) -> bool {
        self.driver.is_simulator()
    }
}

/// The loader keeps one instance of a file, and an instance of the simulator poses as one chip. It also
/// knows instances by name, so the descriptor stays open and its number is never used again.
fn private_copy(library: &Path) -> io::Result<PathBuf> {
    let mut original = File::open(library)?;
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"warpcell-sim".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let mut copy = unsafe { File::from_raw_fd(descriptor) };
    io::copy(&mut original, &mut copy)?;
    Ok(format!("/proc/self/fd/{}", copy.into_raw_fd()).into())
}
