//! Timing on the GPU's own clock.

use std::time::Duration;

use warpcell_core::Result;

use crate::driver::Handle;
use crate::{Gpu, Stream};

/// A point in a stream's work.
#[derive(Debug)]
struct Event {
    gpu: &'static Gpu,
    handle: Handle,
}

impl Event {
    fn new(gpu: &'static Gpu) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: it writes one handle.
        unsafe { gpu.enter()?.cuEventCreate(&mut handle, 0) }?;
        Ok(Self { gpu, handle })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(driver) = self.gpu.enter() {
            // SAFETY: the event is ours.
            let _ = unsafe { driver.cuEventDestroy_v2(self.handle) };
        }
    }
}

impl Stream {
    /// Waits for what `work` queues on this stream, and gives the time that the GPU took over it.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let driver = self.gpu().enter()?;
        let (start, end) = (Event::new(self.gpu())?, Event::new(self.gpu())?);
        let mut milliseconds = 0.0;
        // SAFETY: the event and the stream are live, in the current context.
        unsafe { driver.cuEventRecord(start.handle, self.handle()) }?;
        work()?;
        // SAFETY: as above, and the last call writes one float.
        unsafe {
            driver.cuEventRecord(end.handle, self.handle())?;
            driver.cuEventSynchronize(end.handle)?;
            driver.cuEventElapsedTime(&mut milliseconds, start.handle, end.handle)?;
        }
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}
