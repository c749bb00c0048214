//! Writes `matrix/pins.toml` from the package index that pip is set up to use.

use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;

use crate::matrix::{AXES, Library, Matrix, PINS, Pin, Pins};
use crate::{Workspace, files, process};

/// pip has no command that lists a package's files without downloading them, so borrow its settings and session.
const PRINT_INDEX_PAGE: &str = r#"
import sys
from pip._internal.commands import create_command
command = create_command("download")
options, _ = command.parse_args([])
url = f"{options.index_url.rstrip('/')}/{sys.argv[1]}/"
page = command._build_session(options).get(url, headers={"Accept": "text/html"})
page.raise_for_status()
print(page.text)
"#;

pub fn write_pins(workspace: &Workspace) -> Result<()> {
    let pins = find_pins(&workspace.matrix, |package| {
        process::progress("Listing", package);
        process::output(process::python().args(["-c", PRINT_INDEX_PAGE, package]))
            .with_context(|| format!("cannot list the wheels of {package}"))
    })?;
    let mut text = String::from("# Written by `cargo xtask pin` from axes.toml.\n");
    for (package, versions) in &pins {
        for (version, platforms) in versions {
            for (platform, Pin { file, sha256 }) in platforms {
                writeln!(text, "\n[{package}.{version:?}.{platform}]\nfile = {file:?}\nsha256 = {sha256:?}")?;
            }
        }
    }
    files::write(&workspace.root.join(PINS), text)?;
    process::progress("Wrote", PINS);
    Ok(())
}

fn find_pins(matrix: &Matrix, index_page: impl Fn(&str) -> Result<String>) -> Result<Pins> {
    let mut pins = Pins::new();
    for toolkit in &matrix.cuda {
        for library in Library::ALL {
            let versions = pins.entry(matrix.package(library, toolkit).into()).or_default();
            versions
                .extend(toolkit.nccl.iter().map(|it| (toolkit.version_of(library, it).into(), [].into())));
        }
    }
    let link = Regex::new(r"/(\w+-([\w.]+)-py3-none-(manylinux[\w.]+)\.whl)#sha256=([0-9a-f]{64})")?;
    for (package, versions) in &mut pins {
        let page = index_page(package)?;
        let wheels: Vec<_> = link.captures_iter(&page).collect();
        for (version, platforms) in versions {
            for platform in matrix.platforms.keys() {
                let old = matrix.pins.get(package).and_then(|it| it.get(version)?.get(platform));
                let found =
                    wheels.iter().filter(|wheel| wheel[2] == *version && wheel[3].ends_with(platform));
                let found = found.map(|wheel| Pin { file: wheel[1].into(), sha256: wheel[4].into() });
                // An existing pin stands, so that an index cannot change a wheel under a cell.
                let pin = old.cloned().or_else(|| found.min_by_key(|pin| pin.file.clone()));
                platforms.extend(pin.map(|pin| (platform.clone(), pin)));
            }
            ensure!(!platforms.is_empty(), "{AXES} asks for {package} {version}, which has no wheel");
        }
    }
    Ok(pins)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    /// An index page with the pinned wheels, among others that must not be taken for them.
    fn page(pins: &Pins, package: &str) -> String {
        let link =
            |file: &str, hash: &str| format!("<a href=\"../../files/{file}#sha256={hash}\">{file}</a>\n");
        let mut page = String::new();
        for Pin { file, sha256 } in pins[package].values().flat_map(|platforms| platforms.values()) {
            for decoy in [file.replace("-py3", ".post1-py3"), file.replace("manylinux", "macosx")] {
                page += &link(&decoy, &"0".repeat(64));
            }
            page += &link(file, sha256);
        }
        page
    }

    #[test]
    fn the_pins_are_what_the_axes_ask_for() {
        let mut matrix = Matrix::load(Path::new("../..")).unwrap();
        let pins = std::mem::take(&mut matrix.pins);
        assert_eq!(find_pins(&matrix, |package| Ok(page(&pins, package))).unwrap(), pins);
        assert_eq!(matrix.cells().len(), 6, "with no pins, only the CPU cells exist");

        matrix.cuda[0].nvrtc = "11.8.1".into();
        let error = find_pins(&matrix, |package| Ok(page(&pins, package))).unwrap_err();
        assert!(error.to_string().contains("11.8.1, which has no wheel"));
    }
}
