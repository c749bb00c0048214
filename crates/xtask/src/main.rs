//! The one builder of cells. `cargo xtask` runs it after downloading with pip, and the flake runs its
//! steps in the sandbox.

mod cache;
mod cell;
mod download;
mod files;
mod kernels;
mod matrix;
mod nvrtc;
mod pack;
mod pin;
mod process;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use cache::Cache;
use cell::{Cell, THIS_PLATFORM};
use matrix::{Library, Matrix};

/// Builds and checks warpcell's cells.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// List the named cells that this platform builds
    Cells {
        /// Print every platform's cells, as the flake's `lib.cells` has them
        #[arg(long)]
        json: bool,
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
    #[command(hide = true)]
    Nvrtc { compiler: PathBuf, folder: PathBuf },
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
        self.matrix.cell(name, THIS_PLATFORM)
    }
}

fn run(task: Task) -> Result<()> {
    if let Task::Nvrtc { compiler, folder } = &task {
        return nvrtc::serve(compiler, folder);
    }
    let workspace = &Workspace::open()?;
    match task {
        Task::Cells { json: true } => {
            let cells: Vec<_> = workspace.matrix.cells().iter().map(Cell::to_json).collect();
            println!("{}", serde_json::to_string_pretty(&cells)?);
        }
        Task::Cells { json: false } => {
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
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
