//! What a running case is given.

use warpcell::cuda::{Gpu, OwnedStream, Stream};
use warpcell::{Error, Executor, Result, check_faults};

use crate::spec::Spec;
use crate::staging::{Call, Results};
use crate::{Outcome, Stop, Target};

pub(crate) struct Context<'t> {
    pub target: &'t Target,
    pub seed: u64,
    /// Large cases run at their full size.
    pub full_size: bool,
    stream: Option<OwnedStream>,
}

impl<'t> Context<'t> {
    pub fn new(target: &'t Target, seed: u64, full_size: bool) -> Result<Self> {
        Self { target, seed, full_size, stream: None }.on(target.gpu())
    }

    /// The same case on a new stream of `gpu`, or on the CPU.
    pub fn on(&self, gpu: Option<&'static Gpu>) -> Result<Self> {
        Ok(Self { stream: gpu.map(OwnedStream::new).transpose()?, ..*self })
    }

    pub fn gpu(&self) -> Option<&'static Gpu> {
        self.stream.as_ref().map(|stream| stream.gpu())
    }

    /// The case's own stream. On the CPU the case is skipped.
    pub fn stream(&self) -> Result<Stream, Stop> {
        self.stream
            .as_ref()
            .map(OwnedStream::stream)
            .ok_or_else(|| Stop::Skipped("needs a GPU or the simulator".into()))
    }

    pub fn executor(&self) -> Executor {
        self.stream().map_or(Executor::Cpu, Executor::Cuda)
    }

    /// `full` on a real GPU; `reduced` elsewhere, and when small cases are asked for.
    pub fn size<T>(&self, full: T, reduced: T) -> T {
        if self.full_size { full } else { reduced }
    }

    /// Waits for queued work, and returns the bad argument that it found, if any.
    pub fn finish(&self) -> Result<()> {
        let Some(stream) = &self.stream else { return Ok(()) };
        stream.synchronize()?;
        check_faults(stream.gpu())
    }

    /// Runs a staged call and checks all that it did.
    pub fn complete(&self, call: &Call) -> Result<Results, Stop> {
        let ran = call.run(self.executor()).and_then(|()| self.finish());
        ran.map_err(Stop::from)
            .and_then(|()| call.check())
            .map_err(|stop| Stop::Failed(format!("{stop}\nin a call with {}", call.scene.spec)))
    }

    /// Stages, runs and checks one attention call.
    pub fn attend(&self, spec: &Spec) -> Result<Results, Stop> {
        self.complete(&Call::new(self, spec)?)
    }

    /// Requires a bad value in device memory to be reported, by the call on the CPU and after it on a GPU.
    pub fn expect_fault(&self, queued: Result<()>, argument: &str) -> Outcome {
        if self.gpu().is_none() {
            return expect_refusal(queued, argument);
        }
        queued?;
        expect_refusal(self.finish(), argument)?;
        self.finish().map_err(|error| Stop::from(error).during("reading a fault did not clear it"))
    }
}

/// Requires an argument error that names `argument`.
pub(crate) fn expect_refusal(result: Result<()>, argument: &str) -> Outcome {
    match result {
        Err(error @ Error::Argument { .. }) if error.to_string().contains(argument) => Ok(()),
        Err(error) => Err(Stop::Failed(format!("expected an error about {argument}, but got: {error}"))),
        Ok(()) => Err(Stop::Failed(format!("a bad {argument} was not reported"))),
    }
}
