//! Scratch memory that the library owns, so that callers size, clear and share no workspace.
//!
//! Work in one stream runs in order, so one slot serves all of it. A graph can be replayed on any stream at
//! any time, so each stream of each capture has a slot of its own until the graph is gone.

use std::collections::HashMap;
use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use cudarc::driver::sys::{CUstreamCaptureStatus, CUuserObject_flags, CUuserObjectRetain_flags};
use warpcell_core::{Result, require};

use crate::driver::{Driver, Handle};
use crate::stream::{DEFAULT, PER_THREAD};
use crate::{Gpu, OwnedStream, Stream, lock};

/// Device addresses that work queued inside [`Stream::with_scratch`] may use. Both are 256-byte aligned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Scratch {
    /// At least the zeroed bytes asked for, which the work must leave at zero.
    pub zeroed: u64,
    /// At least the bytes asked for, with any contents.
    pub data: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    stream: Handle,
    thread: Option<ThreadId>,
    capture: Option<u64>,
}

#[derive(Default)]
struct Slot {
    zeroed: Area,
    /// False after growth, and after a failure, which may have left work part-way.
    is_clean: bool,
    data: Area,
}

#[derive(Default)]
struct Area {
    address: u64,
    bytes: usize,
}

impl Area {
    /// Queued work may still use the old memory, and freeing would wait for the GPU, so it is kept. Doubling holds
    /// all that is kept under the size in use.
    fn grow(&mut self, driver: &Driver, needed: usize) -> Result<()> {
        if self.bytes < needed {
            let (mut address, bytes) = (0, needed.max(2 * self.bytes));
            // SAFETY: it writes one address.
            unsafe { driver.cuMemAlloc_v2(&mut address, bytes) }?;
            *self = Self { address, bytes };
        }
        Ok(())
    }
}

/// One GPU's slots. The driver's thread takes this lock, so no driver call is made under it.
#[derive(Default)]
pub(crate) struct Pool(Mutex<Slots>);

#[derive(Default)]
struct Slots {
    taken: HashMap<Key, Arc<Mutex<Slot>>>,
    spare: Vec<Arc<Mutex<Slot>>>,
}

impl Pool {
    /// The key's slot, and whether it has just been given out.
    fn take(&self, key: Key) -> (Arc<Mutex<Slot>>, bool) {
        let mut slots = lock(&self.0);
        if let Some(slot) = slots.taken.get(&key) {
            return (slot.clone(), false);
        }
        let slot = slots.spare.pop().unwrap_or_default();
        slots.taken.insert(key, slot.clone());
        (slot, true)
    }
}

/// A captured slot, which goes back to the pool when this is dropped.
struct Loan {
    gpu: &'static Gpu,
    key: Key,
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut slots = lock(&self.gpu.scratch.0);
        let slot = slots.taken.remove(&self.key);
        slots.spare.extend(slot);
    }
}

impl Loan {
    /// The driver drops the loan when the graph, its clones and its instances are gone and have finished.
    fn give_to(self, driver: &Driver, graph: Handle) -> Result<()> {
        unsafe extern "C" fn end(loan: *mut c_void) {
            // SAFETY: the driver passes the box below, once.
            drop(unsafe { Box::from_raw(loan.cast::<Loan>()) });
        }
        let loan = Box::into_raw(Box::new(self)).cast();
        let mut object = 0;
        let create = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as c_uint;
        let retain = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as c_uint;
        // SAFETY: the graph is being captured, so it is live. The box has one owner on each path, and `end`
        // makes no driver call.
        unsafe {
            driver.cuUserObjectCreate(&mut object, loan, end, 1, create).inspect_err(|_| end(loan))?;
            driver.cuGraphRetainUserObject(graph, object, 1, retain).inspect_err(|_| {
                let _ = driver.cuUserObjectRelease(object, 1);
            })?;
        }
        Ok(())
    }
}

impl Stream {
    /// Calls `work` with scratch memory for the kernels that it queues on this stream. Other threads that
    /// use the stream's scratch wait until it returns; it must not ask for that scratch again itself.
    pub fn with_scratch<T>(
        &self,
        zeroed_bytes: usize,
        bytes: usize,
        work: impl FnOnce(Scratch) -> Result<T>,
    ) -> Result<T> {
        let gpu = self.gpu();
        let limit = gpu.properties().memory_bytes;
        let total = zeroed_bytes.saturating_add(bytes);
        require!(total <= limit, "scratch", "{total} bytes are needed, and the GPU has {limit}");
        let driver = gpu.enter()?;
        let capture = self.capture_state(&driver)?;
        let thread = (self.handle() == PER_THREAD).then(|| thread::current().id());
        let key = Key { stream: self.handle(), thread, capture: capture.map(|(id, _)| id) };
        let (slot, is_new) = gpu.scratch.take(key);
        if let (Some((_, graph)), true) = (capture, is_new) {
            Loan { gpu, key }.give_to(&driver, graph)?;
        }
        let mut slot = lock(&slot);
        slot.is_clean &= slot.zeroed.bytes >= zeroed_bytes;
        if !slot.is_clean || slot.data.bytes < bytes {
            self.prepare(&mut slot, zeroed_bytes, bytes, capture.is_some())?;
        }
        slot.is_clean = false;
        let result = work(Scratch { zeroed: slot.zeroed.address, data: slot.data.address });
        slot.is_clean = result.is_ok();
        result
    }

    /// The id and graph of the capture that the stream is in.
    fn capture_state(&self, driver: &Driver) -> Result<Option<(u64, Handle)>> {
        if self.handle() == DEFAULT {
            return Ok(None);
        }
        let (mut status, mut id, mut graph) = (0, 0, 0);
        // SAFETY: the stream is live, and the last two results are optional.
        unsafe {
            driver.cuStreamGetCaptureInfo_v2(
                self.handle(),
                &mut status,
                &mut id,
                &mut graph,
                null_mut(),
                null_mut(),
            )
        }?;
        Ok((status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as c_uint)
            .then_some((id, graph)))
    }

    #[cold]
    fn prepare(&self, slot: &mut Slot, zeroed_bytes: usize, bytes: usize, capturing: bool) -> Result<()> {
        let driver = self.gpu().enter_relaxed()?;
        slot.zeroed.grow(&driver, zeroed_bytes)?;
        slot.data.grow(&driver, bytes)?;
        if !slot.is_clean && slot.zeroed.bytes > 0 {
            // In the captured stream, the clearing would become part of every replay.
            let side = capturing.then(|| OwnedStream::new(self.gpu())).transpose()?;
            let stream = side.as_deref().unwrap_or(self);
            // SAFETY: the area has this size, and the stream is live.
            unsafe { driver.cuMemsetD8Async(slot.zeroed.address, 0, slot.zeroed.bytes, stream.handle()) }?;
            side.map_or(Ok(()), |side| side.synchronize())?;
        }
        Ok(())
    }
}
