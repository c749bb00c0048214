//! The user's folder of downloads, compiled kernels and verdicts, shared by all checkouts.

use std::env;
use std::fs::{self, File};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};

use crate::files;

pub struct Cache {
    pub root: PathBuf,
}

impl Cache {
    pub fn from_environment() -> Result<Self> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let root = variable("WARPCELL_CACHE")
            .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("warpcell")))
            .or_else(|| Some(env::home_dir()?.join(".cache/warpcell")))
            .context("there is no home folder: set WARPCELL_CACHE to a folder for downloads")?;
        Ok(Self { root: path::absolute(root)? })
    }

    /// Waits until no other process holds `key`. The system frees the lock if its holder dies.
    pub fn lock(&self, key: &str) -> Result<File> {
        let folder = self.root.join("locks");
        fs::create_dir_all(&folder)
            .and_then(|()| File::create(folder.join(key)))
            .and_then(|file| file.lock().map(|()| file))
            .with_context(|| format!("cannot lock a file in {} (WARPCELL_CACHE moves it)", folder.display()))
    }

    /// The folder `kind/key`, which `make` fills once. It appears whole, by one rename, or not at all.
    pub fn entry(&self, kind: &str, key: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let entry = self.root.join(kind).join(key);
        let _lock = self.lock(&format!("{kind}-{key}"))?;
        if !entry.exists() {
            let partial = entry.with_added_extension("partial");
            files::remove_folder(&partial)?;
            fs::create_dir_all(&partial)?;
            if let Err(error) = make(&partial) {
                files::remove_folder(&partial)?;
                return Err(error);
            }
            fs::rename(&partial, &entry)?;
        }
        Ok(entry)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[test]
    fn failed_and_interrupted_work_is_not_trusted() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { root: folder.path().into() };
        let failure = cache.entry("kind", "key", |partial| {
            files::write(&partial.join("half"), "")?;
            anyhow::bail!("failed")
        });
        assert!(failure.is_err());
        files::write(&cache.root.join("kind/key.partial/killed"), "").unwrap();
        let entry = cache.entry("kind", "key", |partial| files::write(&partial.join("whole"), "")).unwrap();
        assert_eq!(files::list(&entry).unwrap(), [entry.join("whole")]);
    }

    #[test]
    fn concurrent_builds_make_an_entry_once() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { root: folder.path().into() };
        let made = AtomicU32::new(0);
        let make = |partial: &Path| {
            made.fetch_add(1, Ordering::Relaxed);
            files::write(&partial.join("file"), "content")
        };
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert!(cache.entry("kind", "key", make).unwrap().join("file").exists()));
            }
        });
        assert_eq!(made.into_inner(), 1);
    }
}
