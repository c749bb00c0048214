//! The driver's objects, behind one lock that is never held while a kernel runs or a module is decoded.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use super::Handle;
use super::graph::{CaptureMode, Graph, UserObject};
use super::module::{Function, LoadedModule};
use super::stream::{Event, Stream};
use crate::chip::Chip;
use crate::fault::{Result, ensure, fault};
use crate::memory::AddressSpace;

#[derive(Clone, Copy)]
pub struct Settings {
    pub chip: Chip,
    pub devices: u32,
    pub seed: u64,
}

/// Objects of one kind. A handle is never used twice, so a stale one is always refused.
pub struct Table<T>(BTreeMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1_0000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

impl<T> Table<T> {
    pub fn add(&mut self, object: T) -> Handle {
        let handle = new_handle();
        self.0.insert(handle, object);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        self.0
            .get_mut(&handle)
            .ok_or_else(|| fault!(InvalidHandle, "{handle:#x} is not a live handle of this kind"))
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.0
            .remove(&handle)
            .ok_or_else(|| fault!(InvalidHandle, "{handle:#x} is not a live handle of this kind"))
    }

    pub fn values(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.values_mut()
    }
}

#[derive(Default)]
pub struct Driver {
    pub settings: Option<Settings>,
    pub initialised: bool,
    pub global: Arc<AddressSpace>,
    pub modules: Table<LoadedModule>,
    pub functions: Table<Function>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub graphs: Table<Graph>,
    pub executables: Table<Graph>,
    /// The references that the caller holds to each.
    pub user_objects: Table<Vec<Arc<UserObject>>>,
}

thread_local! {
    /// The devices whose primary contexts are on this thread's stack.
    pub static CONTEXTS: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) };
    pub static CAPTURE_MODE: Cell<CaptureMode> = const { Cell::new(CaptureMode::Global) };
}

pub fn driver() -> MutexGuard<'static, Driver> {
    static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);
    DRIVER.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn settings() -> Result<Settings> {
    let driver = driver();
    driver
        .settings
        .filter(|_| driver.initialised)
        .ok_or_else(|| fault!(NotInitialized, "cuInit has not been called"))
}

pub fn chip(device: u32) -> Result<Chip> {
    let settings = settings()?;
    ensure!(device < settings.devices, InvalidDevice, "there is no device {}", device as i32);
    Ok(settings.chip)
}

pub fn current_device() -> Result<u32> {
    CONTEXTS
        .with_borrow(|stack| stack.last().copied())
        .ok_or_else(|| fault!(InvalidContext, "no context is current"))
}
