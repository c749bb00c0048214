//! Streams, the work put on them, and events.

use std::sync::Arc;
use std::time::Instant;

use super::graph::Capture;
use super::memory::check_range;
use super::state::{Driver, current_device, driver, settings};
use super::{Handle, Out, entry_points, put};
use crate::fault::{Result, ensure, fault};
use crate::machine::Launch;

pub(super) const LEGACY_STREAM: Handle = 1;
const PER_THREAD_STREAM: Handle = 2;
const NON_BLOCKING: u32 = 1;
const DISABLE_TIMING: u32 = 2;

pub(super) struct Stream {
    pub device: u32,
    /// It synchronises with the legacy stream.
    pub blocking: bool,
    pub capture: Option<Capture>,
}

pub(super) struct Event {
    timed: bool,
    recorded: Option<Instant>,
}

#[derive(Clone)]
pub(super) enum Work {
    Launch(Arc<Launch>),
    Fill { address: u64, value: u8, bytes: u64 },
}

impl Work {
    fn run(&self) -> Result<()> {
        let global = driver().global.clone();
        match *self {
            Self::Launch(ref launch) => launch.run(global, settings()?.seed),
            Self::Fill { bytes: 0, .. } => Ok(()),
            Self::Fill { address, value, bytes } => {
                check_range(&global, address, bytes)?;
                // SAFETY: the range lies in an allocation, which the snapshot keeps mapped.
                unsafe { (address as *mut u8).write_bytes(value, bytes as usize) };
                Ok(())
            }
        }
    }
}

impl Driver {
    /// None for the default streams, which belong to the current context and are never captured.
    pub(super) fn stream(&mut self, handle: Handle) -> Result<Option<&mut Stream>> {
        match handle {
            0 | LEGACY_STREAM => self.refuse_legacy_stream(current_device()?).map(|()| None),
            PER_THREAD_STREAM => current_device().map(|_| None),
            _ => self.streams.get(handle).map(Some),
        }
    }

    /// Fails the stream's capture, if it has one.
    pub(super) fn refuse_on(&mut self, handle: Handle, action: &str) -> Result<()> {
        let Some(capture) = self.stream(handle)?.and_then(|stream| stream.capture.as_mut()) else {
            return Ok(());
        };
        capture.invalidated = true;
        Err(fault!(CaptureUnsupported, "{action} is not allowed on a stream that is being captured"))
    }
}

/// Runs work, or adds it to the stream's capture.
pub(super) fn submit(handle: Handle, work: Work) -> Result<()> {
    let mut driver = driver();
    if let Some(stream) = driver.stream(handle)? {
        if let Work::Launch(launch) = &work {
            ensure!(launch.device == stream.device, InvalidHandle, "the stream belongs to another device");
        }
        if let Some(capture) = &stream.capture {
            ensure!(!capture.invalidated, CaptureInvalidated, "an earlier call spoilt this capture");
            let graph = capture.graph;
            driver.graphs.get(graph)?.work.push(work);
            return Ok(());
        }
    }
    drop(driver);
    work.run()
}

entry_points! {
    fn cuStreamCreate(stream: Out<Handle>, flags: u32) {
        let device = current_device()?;
        put(stream, driver().streams.add(Stream { device, blocking: flags & NON_BLOCKING == 0, capture: None }))
    }

    fn cuStreamDestroy_v2(stream: Handle) {
        driver().streams.remove(stream).map(drop)
    }

    fn cuStreamSynchronize(stream: Handle) {
        driver().refuse_on(stream, "synchronising")
    }

    fn cuEventCreate(event: Out<Handle>, flags: u32) {
        current_device()?;
        put(event, driver().events.add(Event { timed: flags & DISABLE_TIMING == 0, recorded: None }))
    }

    fn cuEventDestroy_v2(event: Handle) {
        driver().events.remove(event).map(drop)
    }

    fn cuEventRecord(event: Handle, stream: Handle) {
        let mut driver = driver();
        driver.refuse_on(stream, "in the simulator, recording an event")?;
        driver.events.get(event)?.recorded = Some(Instant::now());
        Ok(())
    }

    fn cuEventSynchronize(event: Handle) {
        driver().events.get(event).map(drop)
    }

    /// The host's time, which says nothing of a GPU's.
    fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) {
        let time = |event| {
            let recorded = driver().events.get(event).map(|event| event.recorded.filter(|_| event.timed))?;
            recorded.ok_or_else(|| fault!(InvalidHandle, "the event has no time"))
        };
        put(milliseconds, time(end)?.duration_since(time(start)?).as_secs_f32() * 1e3)
    }
}
