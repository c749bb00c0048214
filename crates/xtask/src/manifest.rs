//! `manifest.json`: what a cell is, and what it was made from. Nothing in it varies between builds.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cell::Cell;
use crate::host::Host;
use crate::matrix::{AXES, Library, PINS};
use crate::{Workspace, files, tree};

/// The version of the manifest's layout.
const FORMAT: u32 = 1;

pub const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];

/// A cell is built from these and the crates. `matrix/sources.nix` has the same lists.
const TOP_SOURCES: [&str; 5] = [".cargo/config.toml", "Cargo.lock", "Cargo.toml", AXES, PINS];
/// The folders of a crate that no build reads.
const NOT_BUILT: [&str; 4] = ["bench", "benches", "examples", "tests"];

/// The manifest of the files that are in `tree` so far.
pub fn describe(workspace: &Workspace, cell: &Cell, host: &Host, tree: &Path) -> Result<Value> {
    let mut pins = BTreeMap::new();
    if let Some(gpu) = &cell.gpu {
        for library in Library::ALL {
            let (pin, version) =
                (cell.pin(&workspace.matrix, library)?, gpu.toolkit.version_of(library, &gpu.nccl));
            pins.insert(library, json!({ "version": version, "file": pin.file, "sha256": pin.sha256 }));
        }
    }
    let mut manifest = cell.to_json();
    if let Value::Object(fields) = &mut manifest {
        fields.remove("name");
    }
    manifest["cell"] = json!(cell.name());
    manifest["format"] = json!(FORMAT);
    manifest["version"] = json!(env!("CARGO_PKG_VERSION"));
    manifest["source"] = json!(source_hash(&workspace.root)?);
    manifest["rust"] = json!(host.rust);
    manifest["pins"] = json!(pins);
    manifest["files"] = json!(files::hashes(tree, files::walk(tree, "")?)?);
    Ok(manifest)
}

pub fn write(workspace: &Workspace, cell: &Cell, host: &Host, tree: &Path) -> Result<()> {
    files::write_json(&tree.join(tree::MANIFEST), &describe(workspace, cell, host, tree)?)
}

/// The hashes of a tree's files by path, from its manifest.
pub fn listed_files(manifest: &Path) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Manifest {
        files: BTreeMap<String, String>,
    }
    Ok(files::read_json::<Manifest>(manifest)?.files)
}

/// The files under a source folder, without what editors and Python leave there.
pub fn source_files(root: &Path, relative: &str) -> Result<Vec<String>> {
    let mut paths = files::walk(root, relative)?;
    paths.retain(|path| !(path.contains("/.") || path.ends_with('~') || path.ends_with(".pyc")));
    Ok(paths)
}

fn source_hash(root: &Path) -> Result<String> {
    let mut paths: Vec<_> = TOP_SOURCES.into_iter().chain(LICENCES).map(String::from).collect();
    let is_built = |path: &String| path.split('/').nth(2).is_none_or(|folder| !NOT_BUILT.contains(&folder));
    paths.extend(source_files(root, "crates")?.into_iter().filter(is_built));
    Ok(files::sha256(serde_json::to_vec(&files::hashes(root, paths)?)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_source_hash_follows_code_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let add = |path: &str| files::write(&folder.path().join(path), path).unwrap();
        TOP_SOURCES.into_iter().chain(LICENCES).chain(["crates/a/src/lib.rs"]).for_each(add);
        let mut hash = source_hash(folder.path()).unwrap();
        let mut changes = |path| {
            add(path);
            let before = std::mem::replace(&mut hash, source_hash(folder.path()).unwrap());
            before != hash
        };
        for path in ["README.md", "docs/cells.md", "crates/a/tests/a.rs", "crates/a/src/.lib.rs.swp"] {
            assert!(!changes(path), "{path}");
        }
        for path in [
            "crates/a/src/bench/c.rs",
            "crates/a/data.csv",
            "crates/a/kernels/a.cuh",
            "crates/python/warpcell/__init__.py",
        ] {
            assert!(changes(path), "{path}");
        }
    }
}
