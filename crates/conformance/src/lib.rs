//! The conformance suite: one case list, f64 references and one comparer, for the CPU, the simulator and GPUs.

mod cases;
pub mod compare;
mod context;
mod read;
pub mod reference;
mod runner;
mod scene;
mod spec;
mod staging;
mod target;

use std::fmt;

pub use cases::{Case, Selection};
use context::Context;
pub use read::Reader;
pub use runner::{Plan, Verdict, run};
pub use spec::{CACHE_DTYPES, draw_random};
pub use target::{Target, simulated_packs};

/// Why a case did not pass.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Stop {
    /// It found a fault.
    Failed(String),
    /// It cannot run here.
    Skipped(String),
}

impl Stop {
    /// Says which part of a case failed.
    fn during(self, part: impl fmt::Display) -> Self {
        match self {
            Self::Failed(reason) => Self::Failed(format!("{part}: {reason}")),
            skipped => skipped,
        }
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Failed(reason) | Self::Skipped(reason)) = self;
        f.write_str(reason)
    }
}

impl std::error::Error for Stop {}

impl From<warpcell::Error> for Stop {
    fn from(error: warpcell::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// The result of a case.
pub type Outcome = Result<(), Stop>;

/// Fails with `reason` unless `holds`.
fn ensure(holds: bool, reason: impl fmt::Display) -> Outcome {
    if holds { Ok(()) } else { Err(Stop::Failed(reason.to_string())) }
}
