//! A whole cell: packs, host code, the full suites, then the tree and its own check.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use warpcell_pack::Pack;

use crate::cell::Cell;
use crate::check::{self, Counts};
use crate::host::{self, Host};
use crate::tree::{self, Destination};
use crate::{Workspace, manifest, pack, process, wheel};

/// Builds and checks a cell. `out` changes only if all of that succeeds.
pub fn cell(workspace: &Workspace, cell: &Cell, out: &Path) -> Result<Counts> {
    let destination = Destination::claim(&workspace.cache, out)?;
    let parts = [destination.scratch.join("parts")];
    let host = host::build(&workspace.root, cell)?;
    if cell.gpu.is_some() {
        pack::compile(workspace, cell, &pack::Options::default(), &parts[0])?;
        // Packs are the same on every platform, so their full suite need not run under qemu.
        let native = Cell { platform: cell.builder.clone(), ..cell.clone() };
        let native_host = cell.is_cross().then(|| host::build(&workspace.root, &native)).transpose()?;
        check::full_suites(workspace, &native, native_host.as_ref().unwrap_or(&host), &parts, &parts[0])?;
    }
    let tree = destination.scratch.join("tree");
    let counts = stage(workspace, cell, &host, &parts, &tree)?;
    destination.replace_with(&tree)?;
    Ok(counts)
}

/// Assembles a cell's tree from the earlier steps' outputs, and checks it there.
pub fn stage(
    workspace: &Workspace,
    cell: &Cell,
    host: &Host,
    parts: &[PathBuf],
    tree: &Path,
) -> Result<Counts> {
    process::progress("Staging", cell.name());
    tree::lay_out(cell, cell.sms(), host, parts, tree)?;
    for &sm in cell.sms() {
        let [users, ..] = pack::paths(&cell.require_gpu()?.toolkit, sm);
        ensure!(!Pack::read(&tree.join(&users))?.kernels.is_empty(), "{users} has no kernels");
    }
    wheel::write(workspace, cell, host, tree)?;
    manifest::write(workspace, cell, host, tree)?;
    check::installed_tree(workspace, cell, parts, tree)
}

pub fn print_next_steps(cell: &Cell, out: &Path, counts: Counts) {
    let here = std::env::current_dir().unwrap_or_default();
    let out = out.strip_prefix(here).unwrap_or(out);
    let command = quoted(&out.join(tree::COMMAND));
    let device = if cell.gpu.is_some() { "cuda" } else { "cpu" };
    println!("\n{} is in {}. Its checks: {counts}.", cell.name(), out.display());
    println!("Next{}:", if cell.is_cross() { format!(", on {}", cell.platform) } else { String::new() });
    println!("  {command} info");
    println!("  {command} check --device {device}");
    println!("  {command} bench --device {device}");
    println!("  python3 -m pip install {}", quoted(&wheel::path(cell, out)));
}

/// A path as one word of a shell command.
fn quoted(path: &Path) -> String {
    let text = path.to_string_lossy();
    let plain = text.chars().all(|it| it.is_ascii_alphanumeric() || "/._+-".contains(it));
    if plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
