//! Compiles the Rust code, which is the same for all cells of a platform and profile.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::cell::Cell;
use crate::process;

pub const COMMAND: &str = "warpcell";
pub const SIMULATOR: &str = "libwarpcell_sim.so";
pub const PYTHON_EXTENSION: &str = "libwarpcell_python.so";

/// Compiled host code.
#[derive(clap::Args)]
pub struct Host {
    /// The folder with the command and the shared libraries
    #[arg(long = "host")]
    pub folder: PathBuf,
    /// The version of Rust that compiled them
    #[arg(long)]
    pub rust: String,
}

/// Builds every crate in one cargo run, so that they share their dependencies.
pub fn build(root: &Path, cell: &Cell) -> Result<Host> {
    let mut cargo = process::cargo(root);
    cargo.args(["build", "--workspace", "--exclude", "xtask", "--message-format=json-render-diagnostics"]);
    cargo.args((!cell.debug).then_some("--release"));
    if cell.is_cross() {
        prepare_cross(root, &cell.platform, &mut cargo)?;
    }
    process::progress("Building", format_args!("the {} host code for {}", cell.profile(), cell.platform));
    let messages = process::output(&mut cargo)?;
    let command = messages
        .lines()
        .filter_map(|line| {
            Some(PathBuf::from(serde_json::from_str::<Value>(line).ok()?["executable"].as_str()?))
        })
        .find(|path| path.ends_with(COMMAND));
    let folder = command.as_deref().and_then(Path::parent).context("cargo built no warpcell command")?;
    let version = process::output(rustc(root).arg("--version"))?;
    let rust = version.split(' ').nth(1).context("rustc printed no version")?;
    Ok(Host { folder: folder.into(), rust: rust.into() })
}

/// A command that runs one of a cell's programs here, under qemu if the cell is for another platform.
pub fn runner(cell: &Cell, program: &Path) -> Command {
    if !cell.is_cross() {
        return Command::new(program);
    }
    let mut qemu = Command::new(format!("qemu-{}", cell.platform));
    process::default_variable(&mut qemu, "QEMU_LD_PREFIX", &format!("/usr/{}-linux-gnu", cell.platform));
    qemu.arg(program);
    qemu
}

/// Points cargo at the other platform, and refuses now what would otherwise fail minutes later.
fn prepare_cross(root: &Path, platform: &str, cargo: &mut Command) -> Result<()> {
    let target = format!("{platform}-unknown-linux-gnu");
    let library = process::output(rustc(root).args(["--print", "target-libdir", "--target", &target]))?;
    ensure!(
        Path::new(library.trim()).exists(),
        "Rust has no {platform} library: run `rustup target add {target}`"
    );
    let variable = format!("CARGO_TARGET_{}_LINKER", target.to_uppercase().replace('-', "_"));
    let linker = env::var(&variable).unwrap_or(format!("{platform}-linux-gnu-gcc"));
    for tool in [&linker, &format!("qemu-{platform}")] {
        process::output(Command::new(tool).arg("--version")).with_context(|| {
            format!("a cross cell needs {tool} (on Debian, install crossbuild-essential-arm64 and qemu-user)")
        })?;
    }
    cargo.args(["--target", &target]).env(variable, linker);
    Ok(())
}

fn rustc(root: &Path) -> Command {
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.current_dir(root);
    rustc
}
