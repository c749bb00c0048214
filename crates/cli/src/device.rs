//! The `--device` option.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result};
use warpcell_conformance::Target;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Device {
    Cpu,
    Cuda(u32),
    Sim,
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            "sim" => Ok(Self::Sim),
            _ => text
                .strip_prefix("cuda:")
                .and_then(|ordinal| ordinal.parse().ok())
                .map(Self::Cuda)
                .ok_or("expected cpu, cuda, cuda:N or sim"),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Sim => f.write_str("sim"),
        }
    }
}

/// The cell whose simulator `--device sim` runs.
pub fn simulated_cell() -> Result<PathBuf> {
    warpcell::cuda::cell()
        .context("the simulator is part of a CUDA cell: run that cell's own command, or give --cell")
}

/// The hardware behind a target, in words.
pub fn describe(target: &Target) -> Result<String> {
    let Some(gpu) = target.gpu() else {
        return Ok(format!(
            "the CPU ({}, {} threads)",
            warpcell::cpu::Level::current().name(),
            warpcell::cpu::threads()
        ));
    };
    let name = if target.is_simulator() { "the simulator" } else { &gpu.properties().name };
    Ok(format!("{name} with {}", gpu.pack()?.name()))
}
