//! The kernel lists, `crates/*/kernels/kernels.toml`, and the sources that they name.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;
use serde::Deserialize;

use crate::files;

const SHARED_HEADERS: &str = "crates/cuda/kernels";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct List {
    family: Vec<Family>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Family {
    source: String,
    #[serde(default)]
    min_sm: u32,
    only: Option<String>,
    except: Option<String>,
    #[serde(default)]
    tuned: bool,
    #[serde(default)]
    spill_bytes: u64,
    #[serde(default)]
    probe: bool,
    kernels: BTreeMap<String, BTreeMap<String, i64>>,
}

/// One entry point, with everything that its compile reads.
pub struct Kernel {
    pub name: String,
    pub defines: BTreeMap<String, i64>,
    /// The main file's name, a key of `sources`.
    pub source: String,
    /// Each file's text, by the name that includes it.
    pub sources: BTreeMap<String, String>,
    pub interface: u64,
    /// The most that a release build may spill, if the kernel is tuned.
    pub spill_limit: Option<u64>,
    pub probe: bool,
}

/// The kernels under `root` that belong in the pack for `sm`, whose target is like `90a`.
pub fn for_target(root: &Path, sm: u32, target: &str) -> Result<Vec<Kernel>> {
    let identifier = Regex::new(r"^[A-Za-z_]\w*$")?;
    let mut kernels = Vec::<Kernel>::new();
    for folder in files::list(&root.join("crates"))?.iter().map(|path| path.join("kernels")) {
        let path = folder.join("kernels.toml");
        if !path.exists() {
            continue;
        }
        let header = folder.join("interface.h");
        let interface =
            warpcell_pack::interface_hash(&if header.exists() { files::read(&header)? } else { vec![] });
        for Family { source, min_sm, only, except, tuned, spill_bytes, probe, kernels: variants } in
            files::read_toml::<List>(&path)?.family
        {
            if sm < min_sm || only.is_some_and(|only| only != target) || except.as_deref() == Some(target) {
                continue;
            }
            let sources = gather(&source, &[folder.clone(), root.join(SHARED_HEADERS)])
                .with_context(|| format!("cannot read a source that {} names", path.display()))?;
            for (name, defines) in variants {
                for word in defines.keys().chain([&name]) {
                    ensure!(identifier.is_match(word), "{}: {word:?} is not a C identifier", path.display());
                }
                ensure!(
                    kernels.iter().all(|it| it.name != name),
                    "{}: {name} is listed twice",
                    path.display()
                );
                let (source, sources) = (source.clone(), sources.clone());
                let spill_limit = tuned.then_some(spill_bytes);
                kernels.push(Kernel { name, defines, source, sources, interface, spill_limit, probe });
            }
        }
    }
    Ok(kernels)
}

/// A source and all that it includes. A missing header is left to the compiler, which knows the line.
fn gather(source: &str, search: &[PathBuf]) -> Result<BTreeMap<String, String>> {
    let include = Regex::new(r#"(?m)^\s*#\s*include\s*["<]([^">]+)[">]"#)?;
    let mut sources = BTreeMap::new();
    let mut pending = vec![(source.to_owned(), search[0].join(source))];
    while let Some((name, path)) = pending.pop() {
        if let Entry::Vacant(slot) = sources.entry(name) {
            let text = files::read_text(&path)?;
            pending.extend(include.captures_iter(&text).filter_map(|line| {
                let path = search.iter().map(|folder| folder.join(&line[1])).find(|path| path.is_file())?;
                Some((line[1].to_owned(), path))
            }));
            slot.insert(text);
        }
    }
    Ok(sources)
}
