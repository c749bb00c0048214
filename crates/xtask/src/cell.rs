//! Cells: their names, which ones exist, and why the others do not. `matrix/cells.nix` has the same rules.

use std::collections::BTreeSet;
use std::iter;

use anyhow::{Context, Result, anyhow};
use regex_lite::Regex;
use serde_json::{Value, json};

use crate::matrix::{Library, Matrix, Pin, Toolkit, digits, listed};

/// The platform that xtask itself runs on.
pub const THIS_PLATFORM: &str = std::env::consts::ARCH;

const NAME_SYNTAX: &str =
    "[aarch64-]cudaNNN[-ncclNNNN]-smNN[-smNN...][-debug], with `all` for every SM, or cpu";

#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    pub toolkit: Toolkit,
    pub nccl: String,
    pub sms: Vec<u32>,
}

/// A cell that can be built.
#[derive(Clone, Debug, PartialEq)]
pub struct Cell {
    /// The platform that builds it.
    pub builder: String,
    /// The platform that runs it.
    pub platform: String,
    pub gpu: Option<Gpu>,
    pub debug: bool,
}

impl Cell {
    pub fn is_cross(&self) -> bool {
        self.builder != self.platform
    }

    pub fn profile(&self) -> &'static str {
        if self.debug { "debug" } else { "release" }
    }

    /// The name without a cross prefix, which is the same whatever builds the cell.
    pub fn native_name(&self) -> String {
        let mut parts = Vec::new();
        match &self.gpu {
            None => parts.push("cpu".into()),
            Some(Gpu { toolkit, nccl, sms }) => {
                parts.push(format!("cuda{}", toolkit.number()));
                if *nccl != toolkit.nccl[0] {
                    parts.push(format!("nccl{}", digits(nccl)));
                }
                if *sms == toolkit.sms {
                    parts.push("all".into());
                } else {
                    parts.extend(sms.iter().map(|sm| format!("sm{sm}")));
                }
            }
        }
        parts.extend(self.debug.then(|| "debug".into()));
        parts.join("-")
    }

    pub fn name(&self) -> String {
        if self.is_cross() { format!("{}-{}", self.platform, self.native_name()) } else { self.native_name() }
    }

    /// The cell as `lib.cells` has it.
    pub fn to_json(&self) -> Value {
        let gpu = self.gpu.as_ref();
        json!({
            "name": self.name(),
            "buildSystem": format!("{}-linux", self.builder),
            "system": format!("{}-linux", self.platform),
            "cuda": gpu.map(|gpu| &gpu.toolkit.version),
            "nccl": gpu.map(|gpu| &gpu.nccl),
            "sms": self.sms(),
            "profile": self.profile(),
        })
    }

    /// The SMs, of which the CPU cell has none.
    pub fn sms(&self) -> &[u32] {
        self.gpu.as_ref().map_or(&[], |gpu| &gpu.sms)
    }

    pub fn require_gpu(&self) -> Result<&Gpu> {
        self.gpu.as_ref().with_context(|| format!("the cell {} has no CUDA in it", self.name()))
    }

    /// The wheel of a library. NVRTC runs where the cell is built, and the rest where it is used.
    pub fn pin<'a>(&self, matrix: &'a Matrix, library: Library) -> Result<&'a Pin> {
        let gpu = self.require_gpu()?;
        let platform = if library == Library::Nvrtc { &self.builder } else { &self.platform };
        matrix
            .pin(library, &gpu.toolkit, &gpu.nccl, platform)
            .with_context(|| format!("{library} is not pinned"))
    }
}

/// What a name asks for, which may be impossible.
#[derive(Clone)]
pub struct Request {
    pub builder: String,
    pub platform: String,
    /// `None` is the CPU alone.
    pub cuda: Option<u32>,
    /// `None` is the toolkit's default.
    pub nccl: Option<String>,
    /// Empty for all the toolkit's.
    pub sms: BTreeSet<u32>,
    pub debug: bool,
}

impl Request {
    fn parse(name: &str, builder: &str) -> Option<Self> {
        let syntax = r"^(?:(x86_64|aarch64)-)?(?:cpu|cuda(\d+)(?:-nccl(\d+))?(-all|(?:-sm\d+)+))(-debug)?$";
        let parts = Regex::new(syntax).ok()?.captures(name)?;
        let part = |index| parts.get(index).map(|part| part.as_str());
        Some(Self {
            builder: builder.into(),
            platform: part(1).unwrap_or(builder).into(),
            cuda: part(2).map(str::parse).transpose().ok()?,
            nccl: part(3).map(String::from),
            sms: part(4)
                .unwrap_or("")
                .split("-sm")
                .skip(1)
                .map(|sm| sm.parse().ok())
                .collect::<Option<_>>()?,
            debug: part(5).is_some(),
        })
    }
}

impl Matrix {
    /// The cell with this name when built on `builder`. The error gives the reason and the nearest good cells.
    pub fn cell(&self, name: &str, builder: &str) -> Result<Cell> {
        let (reason, nearest) = match Request::parse(name, builder) {
            None => (format!("a name has the form {NAME_SYNTAX}"), self.nearest_spellings(name, builder)),
            Some(request) => match self.resolve(&request) {
                Ok(cell) => return Ok(cell),
                Err(reason) => (reason, self.nearest_cells(&request)),
            },
        };
        Err(anyhow!("there is no cell {name}: {reason}.\nNearest cells: {}", listed(nearest)))
    }

    pub fn default_name(&self) -> String {
        format!("cuda{}-sm{}", digits(&self.default.cuda), self.default.sm)
    }

    /// Every named cell, for every platform that builds.
    pub fn cells(&self) -> Vec<Cell> {
        let mut choices = vec![(None, None, BTreeSet::new())];
        for toolkit in &self.cuda {
            for nccl in &toolkit.nccl {
                let singles = toolkit.sms.iter().map(|&sm| vec![sm]);
                for sms in singles.chain(self.sm_sets.clone()).chain([vec![]]) {
                    choices.push((Some(toolkit.number()), Some(digits(nccl)), sms.into_iter().collect()));
                }
            }
        }
        let mut cells = Vec::new();
        for (builder, crosses) in &self.platforms {
            for platform in iter::once(builder).chain(crosses) {
                for debug in [false, true] {
                    cells.extend(choices.iter().cloned().filter_map(|(cuda, nccl, sms)| {
                        let (builder, platform) = (builder.clone(), platform.clone());
                        self.resolve(&Request { builder, platform, cuda, nccl, sms, debug }).ok()
                    }));
                }
            }
        }
        cells
    }

    /// The named cells that `builder` can build.
    pub fn cells_on(&self, builder: &str) -> Vec<Cell> {
        self.cells().into_iter().filter(|cell| cell.builder == builder).collect()
    }

    /// The cell that a request means, or the reason that there is none.
    pub fn resolve(&self, request: &Request) -> Result<Cell, String> {
        let Request { builder, platform, .. } = request;
        if !self
            .platforms
            .get(builder)
            .is_some_and(|crosses| builder == platform || crosses.contains(platform))
        {
            return Err(format!("{builder} does not build for {platform}"));
        }
        let gpu = request.cuda.map(|cuda| self.resolve_gpu(cuda, request)).transpose()?;
        Ok(Cell { builder: builder.clone(), platform: platform.clone(), gpu, debug: request.debug })
    }

    fn resolve_gpu(&self, cuda: u32, request: &Request) -> Result<Gpu, String> {
        let version = format!("{}.{}", cuda / 10, cuda % 10);
        let Some(toolkit) = self.toolkit(cuda) else {
            let cause = match self.unavailable.cuda.contains(&version) {
                true => format!("NVIDIA has no wheels for CUDA {version}"),
                false => format!("CUDA {version} is not in the matrix"),
            };
            return Err(format!(
                "{cause}; the versions are {}",
                listed(self.cuda.iter().map(|it| &it.version))
            ));
        };
        let nccl = match &request.nccl {
            Some(wanted) => self.resolve_nccl(toolkit, wanted)?,
            None => &toolkit.nccl[0],
        };
        if let Some(&sm) = request.sms.iter().find(|sm| !toolkit.sms.contains(sm)) {
            return Err(match toolkit.pack_for(sm) {
                Some(pack) => format!("SM {sm} runs the pack of SM {pack}"),
                None => format!("CUDA {version} has no SM {sm}; it has {}", listed(&toolkit.sms)),
            });
        }
        // A cross cell exists only where the native one does, and also needs a compiler for its builder.
        let on_platform = Library::ALL.map(|library| (library, &request.platform));
        for (library, platform) in on_platform.into_iter().chain([(Library::Nvrtc, &request.builder)]) {
            if self.pin(library, toolkit, nccl, platform).is_none() {
                let version = toolkit.version_of(library, nccl);
                return Err(format!("no wheel of {library} {version} is pinned for {platform}"));
            }
        }
        let sms =
            if request.sms.is_empty() { toolkit.sms.clone() } else { Vec::from_iter(request.sms.clone()) };
        Ok(Gpu { toolkit: toolkit.clone(), nccl: nccl.clone(), sms })
    }

    fn resolve_nccl(&self, toolkit: &Toolkit, wanted: &str) -> Result<&String, String> {
        let is_wanted = |version: &&String| digits(version) == wanted;
        let major = toolkit.major();
        let same_major = self.cuda.iter().filter(|other| other.major() == major);
        let usable: BTreeSet<_> = same_major.flat_map(|other| &other.nccl).collect();
        usable.iter().copied().find(is_wanted).ok_or_else(|| {
            let cause = if let Some(version) = self.unavailable.nccl.iter().find(is_wanted) {
                format!("NVIDIA has no wheels for NCCL {version}")
            } else if let Some(version) = self.cuda.iter().flat_map(|other| &other.nccl).find(is_wanted) {
                format!("NCCL {version} is pinned for another CUDA major")
            } else {
                format!("nccl{wanted} is not in the matrix")
            };
            format!("{cause}; CUDA {major} takes NCCL {}", listed(&usable))
        })
    }

    fn toolkit(&self, cuda: u32) -> Option<&Toolkit> {
        self.cuda.iter().find(|toolkit| toolkit.number() == cuda)
    }

    /// The same CUDA with what it does have, and the closest CUDA that has what was asked for.
    fn nearest_cells(&self, request: &Request) -> Vec<String> {
        let name = |request: Request| self.resolve(&request).ok().map(|cell| cell.name());
        let cuda = request.cuda.unwrap_or(0);
        let same_cuda = self.toolkit(cuda).and_then(|toolkit| {
            let closest = |&sm: &u32| *toolkit.sms.iter().rfind(|&&it| it <= sm).unwrap_or(&toolkit.sms[0]);
            let sms = Request { sms: request.sms.iter().map(closest).collect(), ..request.clone() };
            name(sms.clone()).or_else(|| name(Request { nccl: None, ..sms }))
        });
        let mut numbers: Vec<_> = self.cuda.iter().map(Toolkit::number).collect();
        numbers.sort_by_key(|number| number.abs_diff(cuda));
        let other_cuda = [request.nccl.clone(), None].into_iter().find_map(|nccl| {
            numbers
                .iter()
                .find_map(|&it| name(Request { cuda: Some(it), nccl: nccl.clone(), ..request.clone() }))
        });
        let mut nearest: Vec<_> = same_cuda.into_iter().chain(other_cuda).collect();
        nearest.dedup();
        if nearest.is_empty() { vec![self.default_name()] } else { nearest }
    }

    fn nearest_spellings(&self, name: &str, builder: &str) -> Vec<String> {
        let name: String = name.to_lowercase().chars().filter(|&it| it != '.').take(100).collect();
        let mut names: Vec<_> = self.cells_on(builder).iter().map(Cell::name).collect();
        let default = self.default_name();
        names.sort_by_cached_key(|good| (strsim::damerau_levenshtein(good, &name), *good != default));
        names.truncate(3);
        names
    }
}
