//! Small hand-written kernels, run through the driver API on two simulated SM 90 devices.

// Every unsafe call here is one of the driver's, with arguments that live across it.
#![expect(clippy::undocumented_unsafe_blocks)]

mod detectors;
mod driver;
mod harness;
mod overlap;
mod results;
