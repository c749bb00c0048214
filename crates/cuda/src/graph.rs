//! Capturing a stream's work, and replaying it.

use std::ffi::c_uint;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use warpcell_core::{Result, require};

use crate::driver::Handle;
use crate::{Gpu, Stream};

/// Captured work, ready to replay.
#[derive(Debug)]
pub struct Graph {
    gpu: &'static Gpu,
    executable: Handle,
}

impl Stream {
    /// Records what `work` queues on this stream, without running it. The default stream cannot be captured.
    /// The mode is the driver's strictest, which is also PyTorch's.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let driver = self.gpu().enter()?;
        // SAFETY: the stream is live, in the current context.
        unsafe { driver.cuStreamBeginCapture_v2(self.handle(), CU_STREAM_CAPTURE_MODE_GLOBAL as c_uint) }?;
        // A capture left open would make allocation fail in every thread.
        let worked = catch_unwind(AssertUnwindSafe(work));
        let (mut graph, mut executable) = (0, 0);
        // SAFETY: each call gets a handle that the one before it made. An instance outlives its graph.
        let instance = unsafe {
            driver.cuStreamEndCapture(self.handle(), &mut graph).and_then(|()| {
                let made = driver.cuGraphInstantiateWithFlags(&mut executable, graph, 0);
                let _ = driver.cuGraphDestroy(graph);
                made.map(|()| Graph { gpu: self.gpu(), executable })
            })
        };
        worked.unwrap_or_else(|panic| resume_unwind(panic))?;
        Ok(instance?)
    }

    /// Queues a graph's work.
    ///
    /// # Safety
    /// The memory that the captured calls were given must still be valid for them.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        let same = std::ptr::eq(graph.gpu, self.gpu());
        require!(same, "stream", "is on {:?}, and the graph on {:?}", self.gpu(), graph.gpu);
        // SAFETY: both handles are live, and the caller vouches for the memory.
        Ok(unsafe { self.gpu().enter()?.cuGraphLaunch(graph.executable, self.handle()) }?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Ok(driver) = self.gpu.enter() {
            // SAFETY: the instance is ours, and the driver lets a replay in flight finish.
            let _ = unsafe { driver.cuGraphExecDestroy(self.executable) };
        }
    }
}
