//! The data in `matrix/`: the axes, and the wheels pinned for them.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::files;

pub const AXES: &str = "matrix/axes.toml";
pub const PINS: &str = "matrix/pins.toml";

/// An NVIDIA library that comes from a wheel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Library {
    Nvrtc,
    Nccl,
    Cublaslt,
}

impl Library {
    pub const ALL: [Self; 3] = [Self::Nvrtc, Self::Nccl, Self::Cublaslt];
}

impl fmt::Display for Library {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Nvrtc => "NVRTC",
            Self::Nccl => "NCCL",
            Self::Cublaslt => "cuBLASLt",
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Source {
    pub packages: BTreeMap<String, String>,
    pub files: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DefaultCell {
    pub cuda: String,
    pub sm: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Unavailable {
    pub cuda: Vec<String>,
    pub nccl: Vec<String>,
}

/// One CUDA version.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Toolkit {
    pub version: String,
    pub nvrtc: String,
    pub cublaslt: String,
    pub nccl: Vec<String>,
    pub sms: Vec<u32>,
    pub specific: Vec<u32>,
}

impl Toolkit {
    /// The version as a cell's name has it: 124.
    pub fn number(&self) -> u32 {
        digits(&self.version).parse().unwrap_or(0)
    }

    pub fn major(&self) -> u32 {
        self.number() / 10
    }

    /// What follows `sm_` in the compiler's target.
    pub fn target(&self, sm: u32) -> String {
        format!("{sm}{}", if self.specific.contains(&sm) { "a" } else { "" })
    }

    /// The SM whose pack runs on a chip: its own, or an earlier one of its major.
    pub fn pack_for(&self, chip: u32) -> Option<u32> {
        let runs =
            |sm: &u32| *sm == chip || sm / 10 == chip / 10 && *sm < chip && !self.specific.contains(sm);
        self.sms.iter().copied().filter(runs).max()
    }

    /// The version of `library` in a cell with this toolkit and `nccl`.
    pub fn version_of<'a>(&'a self, library: Library, nccl: &'a str) -> &'a str {
        match library {
            Library::Nvrtc => &self.nvrtc,
            Library::Nccl => nccl,
            Library::Cublaslt => &self.cublaslt,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pin {
    pub file: String,
    pub sha256: String,
}

/// Pins by package, version and platform.
pub type Pins = BTreeMap<String, BTreeMap<String, BTreeMap<String, Pin>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Matrix {
    pub default: DefaultCell,
    pub covering: Vec<String>,
    /// Only the flake needs these listed.
    #[serde(rename = "later_minors")]
    _later_minors: Vec<u32>,
    pub platforms: BTreeMap<String, Vec<String>>,
    pub sm_sets: Vec<Vec<u32>>,
    pub unavailable: Unavailable,
    pub libraries: BTreeMap<Library, Source>,
    pub cuda: Vec<Toolkit>,
    #[serde(skip)]
    pub pins: Pins,
}

impl Matrix {
    pub fn load(root: &Path) -> Result<Self> {
        let matrix =
            Self { pins: files::read_toml(&root.join(PINS))?, ..files::read_toml(&root.join(AXES))? };
        for toolkit in &matrix.cuda {
            let (version, major) = (&toolkit.version, toolkit.major());
            let well_formed = *version == format!("{major}.{}", toolkit.number() % 10);
            ensure!(well_formed, "{AXES}: the CUDA version {version:?} is not like \"12.4\"");
            ensure!(!toolkit.nccl.is_empty(), "{AXES}: CUDA {version} needs an NCCL");
            ensure!(!toolkit.sms.is_empty(), "{AXES}: CUDA {version} needs an SM");
            ensure!(
                toolkit.sms.is_sorted_by(|a, b| a < b),
                "{AXES}: list CUDA {version}'s SMs in rising order"
            );
            for library in Library::ALL {
                let source = matrix.libraries.get(&library);
                let known = source.is_some_and(|source| source.packages.contains_key(&major.to_string()));
                ensure!(known, "{AXES}: no package of {library} is named for CUDA {major}");
            }
        }
        Ok(matrix)
    }

    pub fn package(&self, library: Library, toolkit: &Toolkit) -> &str {
        &self.libraries[&library].packages[&toolkit.major().to_string()]
    }

    pub fn pin(&self, library: Library, toolkit: &Toolkit, nccl: &str, platform: &str) -> Option<&Pin> {
        self.pins.get(self.package(library, toolkit))?.get(toolkit.version_of(library, nccl))?.get(platform)
    }
}

/// A version with no dots, as in a cell's name.
pub fn digits(version: &str) -> String {
    version.replace('.', "")
}

/// Items for a sentence or a table's cell: "60, 70, 75".
pub fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
