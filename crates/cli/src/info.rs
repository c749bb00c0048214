//! `warpcell info`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::Value;
use warpcell::cpu::{self, Level};
use warpcell::cuda::{Pack, Runtime};

use crate::output::print_json;

const MANIFEST: &str = "share/warpcell/manifest.json";
const PACKS: &str = "share/warpcell/packs";

#[derive(clap::Args)]
pub struct Options {
    /// Print one JSON object, which includes the whole manifest
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Info {
    version: &'static str,
    cell: Option<String>,
    manifest: Option<Value>,
    packs: Vec<PackInfo>,
    cpu: CpuInfo,
    driver: Found<DriverInfo>,
}

/// Something that this machine may lack.
#[derive(Serialize)]
#[serde(untagged)]
enum Found<T> {
    Present(T),
    Absent { unavailable: String },
}

impl<T> From<warpcell::Result<T>> for Found<T> {
    fn from(result: warpcell::Result<T>) -> Self {
        result.map_or_else(|error| Self::Absent { unavailable: error.to_string() }, Self::Present)
    }
}

#[derive(Serialize)]
struct PackInfo {
    name: String,
    target: String,
    kernels: Vec<String>,
}

#[derive(Serialize)]
struct CpuInfo {
    level: &'static str,
    levels: Vec<&'static str>,
    threads: usize,
}

#[derive(Serialize)]
struct DriverInfo {
    path: String,
    cuda: String,
    simulator: bool,
    gpus: Vec<Found<GpuInfo>>,
}

#[derive(Serialize)]
struct GpuInfo {
    name: String,
    sm: u32,
    multiprocessors: u32,
    memory_bytes: usize,
    pack: Found<String>,
}

/// A cell with no packs is not known to the CUDA runtime, so it is found by its manifest.
fn find_cell() -> Option<PathBuf> {
    warpcell::cuda::cell().or_else(|| {
        let tree = std::env::current_exe().ok()?.ancestors().nth(2)?.to_owned();
        tree.join(MANIFEST).is_file().then_some(tree)
    })
}

fn read_manifest(cell: &Path) -> Result<Option<Value>> {
    let path = cell.join(MANIFEST);
    let read = || Ok::<_, anyhow::Error>(serde_json::from_slice(&fs::read(&path)?)?);
    path.is_file().then(read).transpose().with_context(|| path.display().to_string())
}

fn read_packs(cell: &Path) -> Result<Vec<PackInfo>> {
    let mut paths = vec![cell.to_owned()];
    if !cell.is_file() {
        let folder = if cell.join(PACKS).is_dir() { &cell.join(PACKS) } else { cell };
        let entries =
            folder.read_dir().with_context(|| format!("cannot read the cell {}", cell.display()))?;
        paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    }
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "pack"));
    paths.sort();
    let describe = |pack: Pack| PackInfo {
        name: pack.name(),
        target: pack.target,
        kernels: pack.kernels.into_iter().map(|kernel| kernel.name).collect(),
    };
    paths.iter().map(|path| Ok(describe(Pack::read(path)?))).collect()
}

fn describe_driver(runtime: &'static Runtime) -> DriverInfo {
    let describe = |ordinal| {
        let gpu = runtime.gpu(ordinal)?;
        let properties = gpu.properties();
        Ok(GpuInfo {
            name: properties.name.clone(),
            sm: properties.sm,
            multiprocessors: properties.multiprocessors,
            memory_bytes: properties.memory_bytes,
            pack: gpu.pack().map(Pack::name).into(),
        })
    };
    DriverInfo {
        path: runtime.driver_path().display().to_string(),
        cuda: runtime.driver_version().to_string(),
        simulator: runtime.is_simulator(),
        gpus: (0..runtime.gpu_count()).map(|ordinal| describe(ordinal).into()).collect(),
    }
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let cell = find_cell();
    let info = Info {
        version: env!("CARGO_PKG_VERSION"),
        manifest: cell.as_deref().map_or(Ok(None), read_manifest)?,
        packs: cell.as_deref().map_or(Ok(Vec::new()), read_packs)?,
        cell: cell.map(|cell| cell.display().to_string()),
        cpu: CpuInfo {
            level: Level::current().name(),
            levels: Level::available().map(Level::name).collect(),
            threads: cpu::threads(),
        },
        driver: Runtime::system().map(describe_driver).into(),
    };
    if options.json {
        print_json(&info)?;
    } else {
        for (label, text) in info.lines() {
            writeln!(io::stdout(), "{label:<9} {}", text.replace('\n', "\n          "))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Info {
    fn lines(&self) -> Vec<(String, String)> {
        let mut lines = Vec::new();
        let mut add = |label: &str, text: String| lines.push((label.to_owned(), text));
        add("warpcell", self.version.into());
        add("tree", self.cell.clone().unwrap_or("none found: give --cell, or set WARPCELL_CELL".into()));
        for key in ["cell", "system", "profile", "cuda", "nccl", "rust", "source"] {
            if let Some(value) = self.manifest.as_ref().and_then(|manifest| manifest[key].as_str()) {
                add(key, value.into());
            }
        }
        for PackInfo { name, target, kernels } in &self.packs {
            add("pack", format!("{name}: {} kernels for {target}", kernels.len()));
        }
        let CpuInfo { level, levels, threads } = &self.cpu;
        add("cpu", format!("{level} (of {}), {threads} threads", levels.join(", ")));
        match &self.driver {
            Found::Absent { unavailable } => add("driver", unavailable.clone()),
            Found::Present(DriverInfo { path, cuda, simulator, gpus }) => {
                add(
                    "driver",
                    format!("{path}, for CUDA {cuda}{}", if *simulator { " (the simulator)" } else { "" }),
                );
                for (ordinal, gpu) in gpus.iter().enumerate() {
                    let text = match gpu {
                        Found::Absent { unavailable } => unavailable.clone(),
                        Found::Present(gpu) => gpu.summary(),
                    };
                    add(&format!("cuda:{ordinal}"), text);
                }
            }
        }
        lines
    }
}

impl GpuInfo {
    fn summary(&self) -> String {
        let Self { name, sm, multiprocessors, memory_bytes, pack } = self;
        let pack = match pack {
            Found::Present(pack) => format!("runs {pack}"),
            Found::Absent { unavailable } => unavailable.clone(),
        };
        format!("{name}, SM {sm}, {multiprocessors} multiprocessors, {} GiB\n{pack}", memory_bytes >> 30)
    }
}
