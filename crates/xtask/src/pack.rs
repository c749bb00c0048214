//! Compiles the kernel lists into the packs of one CUDA version and SM.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;
use warpcell_pack::{Entry, Kind, Pack};

use crate::cell::Cell;
use crate::kernels::{self, Kernel};
use crate::matrix::{Library, Toolkit};
use crate::nvrtc::{self, Job};
use crate::{Workspace, download, files, process};

/// Where the users' pack goes in a cell's tree.
pub const USERS_FOLDER: &str = "share/warpcell/packs";

/// The four packs of an SM: their folders, whether they hold the probes, and the form of their code.
const PACKS: [(&str, bool, Kind); 4] = [
    (USERS_FOLDER, false, Kind::Cubin),
    ("share/warpcell/check/ptx", false, Kind::Ptx),
    ("share/warpcell/check/probes", true, Kind::Cubin),
    ("share/warpcell/check/probes/ptx", true, Kind::Ptx),
];

#[derive(clap::Args, Default)]
pub struct Options {
    /// Compile only the kernels whose names match this regular expression
    #[arg(long, value_name = "REGEX")]
    only: Option<Regex>,
    /// Take the kernels from DIR/crates/*/kernels, another copy of the sources
    #[arg(long, value_name = "DIR")]
    kernels_root: Option<PathBuf>,
    /// Print each kernel's registers, spills and stack, and where its PTX and cubin are
    #[arg(long)]
    stats: bool,
    /// How many kernels to compile at once [default: one a core]
    #[arg(long, short)]
    jobs: Option<NonZero<usize>>,
}

/// The paths in a tree of the packs for one SM, the users' first.
pub fn paths(toolkit: &Toolkit, sm: u32) -> [String; 4] {
    PACKS.map(|(folder, ..)| format!("{folder}/cuda{}-sm{sm}.{}", toolkit.number(), warpcell_pack::EXTENSION))
}

/// Writes the packs of each of a cell's SMs into the tree at `out`.
pub fn compile(workspace: &Workspace, cell: &Cell, options: &Options, out: &Path) -> Result<()> {
    let gpu = cell.require_gpu()?;
    let toolkit = &gpu.toolkit;
    let root = options.kernels_root.as_ref().unwrap_or(&workspace.root);
    for &sm in &gpu.sms {
        let target = toolkit.target(sm);
        let mut kernels = kernels::for_target(root, sm, &target)?;
        kernels.retain(|kernel| options.only.as_ref().is_none_or(|only| only.is_match(&kernel.name)));
        ensure!(
            !kernels.is_empty(),
            "no kernel in {}/crates/*/kernels is selected for sm_{target}",
            root.display()
        );
        let compiler = Compiler::new(workspace, cell, sm)?;
        let summary = format!("{} kernels for sm_{target} with NVRTC {}", kernels.len(), toolkit.nvrtc);
        process::progress("Packing", summary);
        let folders = compiler.compile_all(&kernels, options.jobs)?;
        check_resources(&kernels, &folders, options.stats, cell.debug)?;
        for ((_, probe, kind), path) in PACKS.into_iter().zip(paths(toolkit, sm)) {
            let members = kernels.iter().zip(&folders).filter(|(kernel, _)| kernel.probe == probe);
            let pack = Pack {
                cuda: (toolkit.major(), toolkit.number() % 10),
                sm,
                target: format!("sm_{target}"),
                kind,
                kernels: members
                    .map(|(kernel, folder)| entry(kernel, folder, kind))
                    .collect::<Result<_>>()?,
            };
            files::write(&out.join(path), pack.to_bytes())?;
        }
    }
    Ok(())
}

fn entry(kernel: &Kernel, folder: &Path, kind: Kind) -> Result<Entry> {
    let code = match kind {
        Kind::Cubin => files::read(&folder.join(nvrtc::CUBIN))?,
        Kind::Ptx => [files::read(&folder.join(nvrtc::PTX))?, vec![0]].concat(),
    };
    Ok(Entry {
        name: kernel.name.clone(),
        defines: kernel.defines.clone(),
        interface: kernel.interface,
        code,
    })
}

struct Compiler<'a> {
    workspace: &'a Workspace,
    folder: PathBuf,
    hash: &'a str,
    options: Vec<String>,
}

impl<'a> Compiler<'a> {
    fn new(workspace: &'a Workspace, cell: &Cell, sm: u32) -> Result<Self> {
        let toolkit = &cell.require_gpu()?.toolkit;
        let target = format!("--gpu-architecture=sm_{}", toolkit.target(sm));
        let mut options = vec![target, "--std=c++17".into(), "--ptxas-options=-v".into()];
        // From 12.9 NVRTC has a cache of its own, whose hits have no ptxas log and prove nothing.
        options.extend((toolkit.number() >= 129).then(|| "--no-cache".into()));
        options.extend(cell.debug.then(|| "--generate-line-info".into()));
        let folder = download::library(workspace, cell, Library::Nvrtc)?;
        Ok(Self { workspace, folder, hash: &cell.pin(&workspace.matrix, Library::Nvrtc)?.sha256, options })
    }

    /// Each kernel's folder in the cache. The first failure stops the rest from starting.
    fn compile_all(&self, kernels: &[Kernel], jobs: Option<NonZero<usize>>) -> Result<Vec<PathBuf>> {
        let results: Vec<_> = kernels.iter().map(|_| OnceLock::new()).collect();
        let next = AtomicUsize::new(0);
        let work = || {
            loop {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(kernel) = kernels.get(index) else { break };
                let place = format!("{}/{}", index + 1, kernels.len());
                if results[index].get_or_init(|| self.compile(kernel, &place)).is_err() {
                    next.store(kernels.len(), Ordering::Relaxed);
                }
            }
        };
        thread::scope(|scope| {
            for _ in
                0..jobs.or(thread::available_parallelism().ok()).map_or(1, NonZero::get).min(kernels.len())
            {
                scope.spawn(work);
            }
        });
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    fn compile(&self, kernel: &Kernel, place: &str) -> Result<PathBuf> {
        let name = &kernel.name;
        let mut options = self.options.clone();
        options.push(format!("-DKERNEL_NAME={name}"));
        options.extend(kernel.defines.iter().map(|(key, value)| format!("-D{key}={value}")));
        let (source, sources) = (kernel.source.clone(), kernel.sources.clone());
        let job = Job { compiler: self.hash.into(), options, source, sources };
        let compile = |folder: &Path| {
            let start = Instant::now();
            job.run(&self.folder, folder)?;
            let has_entry = files::read_text(&folder.join(nvrtc::PTX))?.contains(&format!(".entry {name}("));
            ensure!(has_entry, "it has no `extern \"C\" __global__` function called KERNEL_NAME");
            process::progress("Compiled", format_args!("{name} ({place}, {:.1?})", start.elapsed()));
            let log = files::read_text(&folder.join(nvrtc::LOG))?;
            // The matrix has old SMs on purpose, so NVRTC's own notice about them is no news.
            let warns = |line: &str| line.contains("warning") && !line.contains("Architectures prior to");
            if log.lines().any(warns) || log.contains("Performance Loss") {
                eprintln!("{}", log.trim_end());
            }
            Ok(())
        };
        let folder = self.workspace.cache.entry("kernels", &job.key()?, compile);
        folder.with_context(|| format!("cannot compile {name} from {}", kernel.source))
    }
}

/// Reads what ptxas reported of each kernel, and refuses a release build in which a tuned one spills.
fn check_resources(kernels: &[Kernel], folders: &[PathBuf], print: bool, debug: bool) -> Result<()> {
    let figure = Regex::new(r"(\d+) (registers|bytes spill stores|bytes stack frame)")?;
    let width = kernels.iter().map(|kernel| kernel.name.len()).max().unwrap_or(0);
    if print {
        println!("{:width$} registers spill stack folder", "kernel");
    }
    let mut spills = Vec::new();
    for (kernel, folder) in kernels.iter().zip(folders) {
        let (name, log) = (&kernel.name, files::read_text(&folder.join(nvrtc::LOG))?);
        let largest = |unit: &str| {
            let values = figure.captures_iter(&log).filter(|found| found[2].ends_with(unit));
            let value = values.filter_map(|found| found[1].parse::<u64>().ok()).max();
            value.with_context(|| format!("ptxas did not report the {unit} of {name}:\n{log}"))
        };
        let (registers, spill, stack) =
            (largest("registers")?, largest("spill stores")?, largest("stack frame")?);
        if print {
            println!("{name:width$} {registers:9} {spill:5} {stack:5} {}", folder.display());
        }
        if kernel.spill_limit.is_some_and(|limit| spill > limit) {
            spills.push(format!("{name} spills {spill} bytes at {registers} registers"));
        }
    }
    ensure!(
        debug || spills.is_empty(),
        "a tuned kernel may not spill in a release cell:\n{}",
        spills.join("\n")
    );
    Ok(())
}
