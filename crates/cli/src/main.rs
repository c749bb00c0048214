//! The `warpcell` command.

mod bench;
mod check;
mod device;
mod info;
mod output;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Attention kernels, built and checked for one platform, CUDA and GPU.
#[derive(Parser)]
#[command(name = "warpcell", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// A cell's tree or a folder of packs [default: $WARPCELL_CELL, else the cell that holds this command]
    #[arg(long, global = true, value_name = "DIR")]
    cell: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Show the cell, its kernel packs, and this machine's CPU and GPUs
    Info(info::Options),
    /// Compare the kernels with f64 references
    Check(check::Options),
    /// Time decode attention beside the time to read its cache
    Bench(bench::Options),
}

fn run(cli: Cli) -> anyhow::Result<ExitCode> {
    if let Some(cell) = &cli.cell {
        anyhow::ensure!(cell.exists(), "--cell: {} does not exist", cell.display());
        warpcell::cuda::set_cell(cell)?;
    }
    match cli.command {
        Command::Info(options) => info::run(&options),
        Command::Check(options) => check::run(&options, cli.cell.as_deref()),
        Command::Bench(options) => bench::run(&options),
    }
}

fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        let reader_left =
            error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
        if !reader_left {
            eprintln!("error: {error:#}");
        }
        ExitCode::from(2)
    })
}
