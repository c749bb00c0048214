//! The layout of a cell's tree, and replacing one tree by another.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::cache::Cache;
use crate::cell::Cell;
use crate::host::{self, Host};
use crate::{files, manifest, pack};

pub const COMMAND: &str = "bin/warpcell";
pub const SHARE: &str = "share/warpcell";
pub const MANIFEST: &str = "share/warpcell/manifest.json";
pub const REPORT: &str = "share/warpcell/report.json";
const SIMULATOR: &str = "share/warpcell/check/libwarpcell_sim.so";

/// Copies the command, and the simulator and packs of `sms`, into `tree`.
pub fn lay_out(cell: &Cell, sms: &[u32], host: &Host, parts: &[PathBuf], tree: &Path) -> Result<()> {
    let install = |from: PathBuf, to: &str, mode| -> Result<()> {
        files::write(&tree.join(to), files::read(&from)?)?;
        Ok(fs::set_permissions(tree.join(to), Permissions::from_mode(mode))?)
    };
    install(host.folder.join(host::COMMAND), COMMAND, 0o755)?;
    if let Some(gpu) = &cell.gpu {
        install(host.folder.join(host::SIMULATOR), SIMULATOR, 0o755)?;
        for path in sms.iter().flat_map(|&sm| pack::paths(&gpu.toolkit, sm)) {
            install(find(parts, &path)?, &path, 0o644)?;
        }
    }
    Ok(())
}

/// A file that one of the earlier steps made.
pub fn find(parts: &[PathBuf], path: &str) -> Result<PathBuf> {
    parts
        .iter()
        .map(|part| part.join(path))
        .find(|it| it.exists())
        .with_context(|| format!("nothing made {path}"))
}

/// The right to replace the tree at one path, with a scratch folder beside it.
///
/// After a failure that folder stays until the next claim, so that a failed case can be run again in it.
pub struct Destination {
    out: PathBuf,
    pub scratch: PathBuf,
    _lock: File,
}

impl Destination {
    pub fn claim(cache: &Cache, out: &Path) -> Result<Self> {
        let resolve = || match (out.parent(), out.file_name()) {
            (Some(parent), Some(name)) if !out.exists() => {
                let parent = Path::new(".").join(parent);
                fs::create_dir_all(&parent)?;
                Ok(parent.canonicalize()?.join(name))
            }
            _ => out.canonicalize(),
        };
        let out = resolve().with_context(|| format!("cannot make the folder {}", out.display()))?;
        let _lock = cache.lock(&format!("tree-{}", files::sha256(out.as_os_str().as_encoded_bytes())))?;
        check_replaceable(&out)?;
        let scratch = out.with_file_name(format!(".{}.warpcell-partial", files::name(&out)));
        files::remove_folder(&scratch)?;
        Ok(Self { out, scratch, _lock })
    }

    /// Moves a finished tree into place by renames, so that the path never holds part of one.
    pub fn replace_with(self, tree: &Path) -> Result<()> {
        check_replaceable(&self.out)?;
        let cannot_replace = || format!("cannot replace {}", self.out.display());
        if self.out.exists() {
            fs::rename(&self.out, self.scratch.join("replaced")).with_context(cannot_replace)?;
        }
        fs::rename(tree, &self.out).with_context(cannot_replace)?;
        files::remove_folder(&self.scratch)
    }
}

/// Only files that an earlier build wrote may be deleted.
fn check_replaceable(out: &Path) -> Result<()> {
    let manifest = out.join(MANIFEST);
    let foreign = if !out.exists() {
        None
    } else if manifest.exists() {
        let listed = manifest::listed_files(&manifest)?;
        files::walk(out, "")?
            .into_iter()
            .find(|it| !listed.contains_key(it) && it != MANIFEST && it != REPORT)
    } else {
        files::list(out)?.first().map(|path| files::name(path))
    };
    if let Some(file) = foreign {
        bail!("{} holds {file}, which is no part of a cell: give --out a new or empty folder", out.display());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_earlier_cell_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, out) = (Cache { root: folder.path().join("cache") }, folder.path().join("a cell"));
        for content in ["first", "second"] {
            let destination = Destination::claim(&cache, &out).unwrap();
            let tree = destination.scratch.join("tree");
            files::write(&tree.join(COMMAND), content).unwrap();
            files::write(&tree.join(MANIFEST), r#"{"files": {"bin/warpcell": ""}}"#).unwrap();
            destination.replace_with(&tree).unwrap();
            assert_eq!(files::read_text(&out.join(COMMAND)).unwrap(), content);
        }
        assert_eq!(files::list(folder.path()).unwrap(), [out.clone(), cache.root.clone()]);

        files::write(&out.join("bin/notes.txt"), "").unwrap();
        let refusal = |out| Destination::claim(&cache, out).err().unwrap().to_string();
        assert!(refusal(&out).contains("holds bin/notes.txt"));
        assert!(refusal(folder.path()).contains("holds a cell"));
    }
}
