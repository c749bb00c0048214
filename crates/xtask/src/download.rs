//! Gets a pinned wheel through pip, checks its hash and unpacks its shared libraries.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use zip::ZipArchive;

use crate::cache::Cache;
use crate::cell::Cell;
use crate::matrix::{Library, Pin};
use crate::{Workspace, files, process};

/// The folder that holds one of a cell's libraries.
pub fn library(workspace: &Workspace, cell: &Cell, library: Library) -> Result<PathBuf> {
    let pin = cell.pin(&workspace.matrix, library)?;
    unpacked(&workspace.cache, pin, &workspace.matrix.libraries[&library].files)
}

fn unpacked(cache: &Cache, pin: &Pin, prefix: &str) -> Result<PathBuf> {
    cache.entry("libraries", &format!("{prefix}-{}", pin.sha256), |folder| {
        let wheel = cache.root.join("wheels").join(&pin.file);
        if wheel.exists() {
            check_hash(&wheel, pin).context("remove the cached wheel to download it again")?;
        } else {
            let download = folder.join(&pin.file);
            pip_download(pin, folder).with_context(|| format!("cannot download {}", pin.file))?;
            check_hash(&download, pin)?;
            fs::create_dir_all(cache.root.join("wheels"))?;
            fs::rename(download, &wheel)?;
        }
        extract(&wheel, prefix, folder).with_context(|| format!("cannot unpack {}", wheel.display()))
    })
}

fn pip_download(pin: &Pin, folder: &Path) -> Result<()> {
    let parts: Vec<_> = pin.file.split('-').collect();
    let [package, version, _, _, tags] = parts[..] else { anyhow::bail!("that is not a wheel's name") };
    let platform = tags.split('.').next().unwrap_or(tags);
    process::progress("Downloading", format_args!("{package} {version}, under NVIDIA's licence"));
    let mut pip = process::pip("download");
    pip.args(["--no-deps", "--no-cache-dir", "--only-binary=:all:"]);
    pip.args(["--platform", platform, "--dest"]).arg(folder);
    process::run(pip.arg(format!("{package}=={version}")))
}

fn check_hash(wheel: &Path, pin: &Pin) -> Result<()> {
    let found = files::sha256_of_file(wheel)?;
    ensure!(found == pin.sha256, "{} has the SHA-256 {found}, but {} is pinned", wheel.display(), pin.sha256);
    Ok(())
}

fn extract(wheel: &Path, prefix: &str, folder: &Path) -> Result<()> {
    let mut archive = ZipArchive::new(File::open(wheel)?)?;
    for index in 0..archive.len() {
        let mut member = archive.by_index(index)?;
        let name = files::name(member.name().as_ref());
        // NVRTC's `.alt` files are a second copy of the compiler.
        if name.starts_with(prefix) && name.contains(".so") && !name.contains(".alt.") {
            io::copy(&mut member, &mut File::create(folder.join(name))?)?;
        }
    }
    ensure!(!files::list(folder)?.is_empty(), "it has no {prefix}*.so");
    Ok(())
}
