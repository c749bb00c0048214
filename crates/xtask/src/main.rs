//! The one builder of cells. `cargo xtask` runs it after downloading with pip, and the flake runs its
//! steps in the sandbox.

mod auto;
mod batch;
mod build;
mod cache;
mod cell;
mod check;
mod download;
mod files;
mod host;
mod kernels;
mod manifest;
mod matrix;
mod nvrtc;
mod pack;
mod pin;
mod process;
mod support;
mod test;
mod tree;
mod wheel;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use cache::Cache;
use cell::{Cell, THIS_PLATFORM};
use host::Host;
use matrix::{Library, Matrix};

/// Builds and checks warpcell's cells.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build a cell and check its kernels
    Build {
        /// A name such as cuda124-sm90 or cpu, or `auto` for this machine's GPU and driver
        cell: String,
        /// Where the cell's tree goes [default: target/cells/CELL]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
    /// Build the default cell, then run the Rust and Python tests against it
    Test,
    /// Build and check many cells, and print a table. Run it again to resume
    Matrix {
        /// Names, in which `*` stands for anything [default: cpu, and one cell for each CUDA and SM]
        cells: Vec<String>,
        /// Take the covering set that CI builds
        #[arg(long, conflicts_with = "cells")]
        covering: bool,
        /// The folder for the cells' trees [default: target/cells]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
    /// List the named cells that this platform builds
    Cells {
        /// Print every platform's cells, as the flake's `lib.cells` has them
        #[arg(long)]
        json: bool,
        /// Print the support table of docs/cells.md
        #[arg(long, conflicts_with = "json")]
        table: bool,
    },
    /// Compile only a cell's kernel packs, into DIR/share/warpcell
    Pack {
        cell: String,
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        #[command(flatten)]
        options: pack::Options,
    },
    /// Download one of a cell's pinned NVIDIA libraries, and print its folder
    Fetch { cell: String, library: Library },
    /// Write the wheels' names and hashes to matrix/pins.toml
    Pin,
    /// The flake's step that runs the full suite on a cell's packs
    #[command(hide = true)]
    Suite(Step),
    /// The flake's step that assembles a cell's tree and checks it
    #[command(hide = true)]
    Stage(Step),
    #[command(hide = true)]
    Nvrtc { compiler: PathBuf, folder: PathBuf },
}

#[derive(clap::Args)]
struct Step {
    cell: String,
    #[command(flatten)]
    host: Host,
    /// The outputs of the earlier steps
    #[arg(long, num_args = 0..)]
    parts: Vec<PathBuf>,
    #[arg(long)]
    out: PathBuf,
}

/// The checkout that xtask was started in.
struct Workspace {
    root: PathBuf,
    matrix: Matrix,
    cache: Cache,
}

impl Workspace {
    fn open() -> Result<Self> {
        let here = std::env::current_dir()?;
        let root = here.ancestors().find(|folder| folder.join(matrix::AXES).exists());
        let root = root.context("run this inside a checkout of warpcell")?;
        Ok(Self { root: root.into(), matrix: Matrix::load(root)?, cache: Cache::from_environment()? })
    }

    fn cell(&self, name: &str) -> Result<Cell> {
        if name == "auto" { auto::cell(&self.matrix) } else { self.matrix.cell(name, THIS_PLATFORM) }
    }

    fn cells_folder(&self) -> PathBuf {
        self.root.join("target/cells")
    }
}

fn run(task: Task) -> Result<()> {
    if let Task::Nvrtc { compiler, folder } = &task {
        return nvrtc::serve(compiler, folder);
    }
    let workspace = &Workspace::open()?;
    match task {
        Task::Build { cell, out } => {
            let cell = workspace.cell(&cell)?;
            let out = out.unwrap_or_else(|| workspace.cells_folder().join(cell.name()));
            let counts = build::cell(workspace, &cell, &out)?;
            build::print_next_steps(&cell, &out, counts);
        }
        Task::Test => test::run(workspace)?,
        Task::Matrix { cells, covering, out } => {
            let cells = if covering { workspace.matrix.covering.clone() } else { cells };
            batch::run(workspace, &cells, &out.unwrap_or(workspace.cells_folder()))?
        }
        Task::Suite(Step { cell, host, parts, out }) => {
            check::full_suites(workspace, &workspace.cell(&cell)?, &host, &parts, &out)?;
        }
        Task::Stage(Step { cell, host, parts, out }) => {
            build::stage(workspace, &workspace.cell(&cell)?, &host, &parts, &out)?;
        }
        Task::Cells { table: true, .. } => print!("{}", support::table(&workspace.matrix)),
        Task::Cells { json: true, .. } => {
            let cells: Vec<_> = workspace.matrix.cells().iter().map(Cell::to_json).collect();
            println!("{}", serde_json::to_string_pretty(&cells)?);
        }
        Task::Cells { .. } => {
            for cell in workspace.matrix.cells_on(THIS_PLATFORM) {
                println!("{}", cell.name());
            }
        }
        Task::Pack { cell, out, options } => {
            pack::compile(workspace, &workspace.cell(&cell)?, &options, &out)?
        }
        Task::Fetch { cell, library } => {
            println!("{}", download::library(workspace, &workspace.cell(&cell)?, library)?.display());
        }
        Task::Pin => pin::write_pins(workspace)?,
        Task::Nvrtc { .. } => {}
    }
    Ok(())
}

fn main() -> ExitCode {
    // SAFETY: no other thread exists yet. With the default action, `cargo xtask cells | head` ends quietly.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
