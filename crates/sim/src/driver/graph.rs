//! Stream capture, graphs and the user objects that graphs keep alive.

use std::ffi::c_void;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::state::{CAPTURE_MODE, Driver, driver, new_handle};
use super::stream::{Stream, Work, submit};
use super::{Handle, Out, entry_points, put};
use crate::fault::{Result, Status, ensure, fault};

const MOVE_REFERENCES: u32 = 1;
const MAX_REFERENCES: u32 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

impl CaptureMode {
    fn parse(mode: u32) -> Result<Self> {
        let known = [Self::Global, Self::ThreadLocal, Self::Relaxed].get(mode as usize).copied();
        known.ok_or_else(|| fault!(InvalidValue, "unknown capture mode {mode}"))
    }
}

pub(super) struct Capture {
    id: u64,
    mode: CaptureMode,
    thread: ThreadId,
    pub graph: Handle,
    pub invalidated: bool,
}

pub(super) struct UserObject {
    pointer: usize,
    destroy: unsafe extern "C" fn(*mut c_void),
}

impl Drop for UserObject {
    fn drop(&mut self) {
        // SAFETY: the caller of `cuUserObjectCreate` gave this function to be called once on this pointer.
        unsafe { (self.destroy)(self.pointer as *mut c_void) }
    }
}

/// Dropping one may call the user's code, so it is never dropped under the driver's lock.
#[derive(Clone, Default)]
pub(super) struct Graph {
    pub work: Vec<Work>,
    objects: Vec<Arc<UserObject>>,
}

impl Driver {
    /// Fails, and spoils them, if any captures are `affected`.
    pub(super) fn refuse_captures(
        &mut self,
        affected: impl Fn(&Stream, &Capture) -> bool,
        action: &str,
    ) -> Result<()> {
        let mut allowed = true;
        for stream in self.streams.values() {
            let hit = stream.capture.as_ref().is_some_and(|capture| affected(stream, capture));
            stream.capture.iter_mut().for_each(|capture| capture.invalidated |= hit);
            allowed &= !hit;
        }
        ensure!(allowed, CaptureUnsupported, "{action} is not allowed during this stream capture");
        Ok(())
    }

    /// For the calls that capture modes govern.
    pub(super) fn refuse_unsafe_call(&mut self, action: &str) -> Result<()> {
        let (mode, thread) = (CAPTURE_MODE.get(), thread::current().id());
        let affected = |_: &Stream, capture: &Capture| match (mode, capture.mode) {
            (CaptureMode::Relaxed, _) | (_, CaptureMode::Relaxed) => false,
            (CaptureMode::Global, CaptureMode::Global) => true,
            _ => capture.thread == thread,
        };
        self.refuse_captures(affected, action)
    }

    pub(super) fn refuse_legacy_stream(&mut self, device: u32) -> Result<()> {
        let refused = self.refuse_captures(
            |stream, _| stream.blocking && stream.device == device,
            "using the legacy stream",
        );
        refused.map_err(|mut fault| {
            fault.status = Status::CaptureImplicit;
            fault
        })
    }

    /// Takes `count` of the caller's references, or copies of them.
    fn references(&mut self, object: Handle, count: u32, takes: bool) -> Result<Vec<Arc<UserObject>>> {
        let (held, count) = (self.user_objects.get(object)?, count as usize);
        let limit = if takes { held.len() } else { MAX_REFERENCES as usize };
        ensure!((1..=limit).contains(&count), InvalidValue, "the count must be 1 to {limit}");
        if !takes {
            Ok(vec![held[0].clone(); count])
        } else if count < held.len() {
            Ok(held.split_off(held.len() - count))
        } else {
            self.user_objects.remove(object)
        }
    }
}

entry_points! {
    fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) {
        let mode = mode.ok_or_else(|| fault!(InvalidValue, "the mode pointer is null"))?;
        *mode = CAPTURE_MODE.replace(CaptureMode::parse(*mode)?) as u32;
        Ok(())
    }

    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) {
        let mode = CaptureMode::parse(mode)?;
        let mut driver = driver();
        let own = driver.stream(stream)?.ok_or_else(|| fault!(CaptureUnsupported, "a default stream cannot be captured"))?;
        ensure!(own.capture.is_none(), IllegalState, "the stream is already being captured");
        let graph = driver.graphs.add(Graph::default());
        let capture = Capture { id: new_handle() as u64, mode, thread: thread::current().id(), graph, invalidated: false };
        driver.streams.get(stream)?.capture = Some(capture);
        Ok(())
    }

    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        let capture = driver().stream(stream)?.and_then(|stream| stream.capture.take());
        let capture = capture.ok_or_else(|| fault!(IllegalState, "the stream is not being captured"))?;
        let right_thread = capture.mode == CaptureMode::Relaxed || capture.thread == thread::current().id();
        if right_thread && !capture.invalidated {
            return put(graph, capture.graph);
        }
        let spoilt = driver().graphs.remove(capture.graph)?;
        drop(spoilt);
        put(graph, 0)?;
        ensure!(right_thread, CaptureWrongThread, "another thread began this capture");
        Err(fault!(CaptureInvalidated, "an earlier call spoilt this capture"))
    }

    fn cuStreamGetCaptureInfo_v2(
        stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>, dependencies: Out<usize>, count: Out<usize>,
    ) {
        ensure!(dependencies.is_none() && count.is_none(), NotSupported, "the simulator's graphs have no nodes to list");
        let mut driver = driver();
        let Some(capture) = driver.stream(stream)?.and_then(|stream| stream.capture.as_ref()) else { return put(status, 0) };
        id.map(|id| id.write(capture.id));
        graph.map(|graph| graph.write(capture.graph));
        put(status, 1 + u32::from(capture.invalidated))
    }

    fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, flags: u64) {
        ensure!(flags == 0, NotSupported, "the simulator takes no instantiation flags");
        let mut driver = driver();
        let copy = driver.graphs.get(graph)?.clone();
        put(executable, driver.executables.add(copy))
    }

    fn cuGraphLaunch(executable: Handle, stream: Handle) {
        driver().refuse_on(stream, "launching a graph")?;
        let graph = driver().executables.get(executable)?.clone();
        graph.work.into_iter().try_for_each(|work| submit(stream, work))
    }

    fn cuGraphDestroy(graph: Handle) {
        let graph = driver().graphs.remove(graph);
        graph.map(drop)
    }

    fn cuGraphExecDestroy(executable: Handle) {
        let graph = driver().executables.remove(executable);
        graph.map(drop)
    }

    fn cuUserObjectCreate(
        object: Out<Handle>, pointer: *mut c_void, destroy: Option<unsafe extern "C" fn(*mut c_void)>, count: u32, flags: u32,
    ) {
        let valid = flags == 1 && (1..=MAX_REFERENCES).contains(&count) && object.is_some();
        let destroy = destroy.filter(|_| valid).ok_or_else(|| fault!(InvalidValue, "bad flags, count or pointer"))?;
        let reference = Arc::new(UserObject { pointer: pointer as usize, destroy });
        put(object, driver().user_objects.add(vec![reference; count as usize]))
    }

    fn cuUserObjectRelease(object: Handle, count: u32) {
        let references = driver().references(object, count, true);
        references.map(drop)
    }

    fn cuGraphRetainUserObject(graph: Handle, object: Handle, count: u32, flags: u32) {
        let mut driver = driver();
        driver.graphs.get(graph)?;
        let references = driver.references(object, count, flags & MOVE_REFERENCES != 0)?;
        driver.graphs.get(graph).map(|graph| graph.objects.extend(references))
    }
}
