//! Writes a cell's Python wheel: the package, the abi3 extension, the users' packs and the manifest.

use std::collections::BTreeMap;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};
use zip::write::SimpleFileOptions;
use zip::{DateTime, ZipWriter};

use crate::cell::Cell;
use crate::host::{self, Host};
use crate::{Workspace, files, manifest, pack, tree};

/// The version, whose local part names the cell: `0.1.0+cuda124.sm90`.
fn version(cell: &Cell) -> String {
    format!("{}+{}", env!("CARGO_PKG_VERSION"), cell.native_name().replace('-', "."))
}

fn tag(cell: &Cell) -> String {
    format!("cp310-abi3-linux_{}", cell.platform)
}

pub fn path(cell: &Cell, tree: &Path) -> PathBuf {
    tree.join(tree::SHARE).join(format!("warpcell-{}-{}.whl", version(cell), tag(cell)))
}

pub fn write(workspace: &Workspace, cell: &Cell, host: &Host, tree: &Path) -> Result<()> {
    let python = workspace.root.join("crates/python");
    let mut members = BTreeMap::new();
    for path in manifest::source_files(&python, "warpcell")? {
        members.insert(path.clone(), files::read(&python.join(path))?);
    }
    members
        .insert("warpcell/_native.abi3.so".into(), files::read(&host.folder.join(host::PYTHON_EXTENSION))?);
    let mut manifest = manifest::describe(workspace, cell, host, tree)?;
    let mut packs = BTreeMap::new();
    for path in files::walk(tree, pack::USERS_FOLDER)? {
        let (name, pack) = (format!("packs/{}", files::name(path.as_ref())), files::read(&tree.join(path))?);
        packs.insert(name.clone(), files::sha256(&pack));
        members.insert(format!("warpcell/{name}"), pack);
    }
    manifest["files"] = serde_json::to_value(packs)?;
    members.insert("warpcell/manifest.json".into(), serde_json::to_vec_pretty(&manifest)?);

    let info = format!("warpcell-{}.dist-info", version(cell));
    let mut metadata = format!(
        "Metadata-Version: 2.4\nName: warpcell\nVersion: {}\nSummary: Attention kernels for LLM inference engines\n\
         Requires-Python: >=3.10\nLicense-Expression: {}\n",
        version(cell),
        env!("CARGO_PKG_LICENSE")
    );
    for licence in manifest::LICENCES {
        metadata += &format!("License-File: {licence}\n");
        members.insert(format!("{info}/licenses/{licence}"), files::read(&workspace.root.join(licence))?);
    }
    members.insert(format!("{info}/METADATA"), metadata.into());
    let wheel = format!("Wheel-Version: 1.0\nGenerator: xtask\nRoot-Is-Purelib: false\nTag: {}\n", tag(cell));
    members.insert(format!("{info}/WHEEL"), wheel.into());
    files::write(&path(cell, tree), archive(members, &format!("{info}/RECORD"))?)
}

/// A zip of the members and their record, with fixed times and modes.
fn archive(members: BTreeMap<String, Vec<u8>>, record_path: &str) -> Result<Vec<u8>> {
    let mut record = Vec::new();
    for (path, content) in &members {
        let hash = URL_SAFE_NO_PAD.encode(Sha256::digest(content));
        writeln!(record, "\"{}\",sha256={hash},{}", path.replace('"', "\"\""), content.len())?;
    }
    writeln!(record, "{record_path},,")?;
    let options =
        SimpleFileOptions::default().last_modified_time(DateTime::default()).unix_permissions(0o644);
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (path, content) in members.into_iter().chain([(record_path.into(), record)]) {
        zip.start_file(path, options)?;
        zip.write_all(&content)?;
    }
    Ok(zip.finish()?.into_inner())
}
