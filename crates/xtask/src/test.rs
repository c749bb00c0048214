//! `cargo xtask test`: the Rust and Python tests, against the default cell.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use regex_lite::Regex;

use crate::cell::Cell;
use crate::check::Counts;
use crate::{Workspace, build, files, process, wheel};

const CARGO_SUMMARY: &str = r"(?m)^test result: .*";
const PYTEST_SUMMARY: &str = r"(?m)^=+ \d+ \w+.* in [\d.]+s.*";
const PYTHON_REQUIREMENTS: [&str; 2] = ["numpy>=2", "pytest>=8"];

pub fn run(workspace: &Workspace) -> Result<()> {
    // Taken first, because cargo may replace the running program.
    let xtask = env::current_exe()?;
    let cell = workspace.cell(&workspace.matrix.default_name())?;
    let tree = workspace.cells_folder().join(cell.name());
    build::cell(workspace, &cell, &tree)?;

    // The release profile tests the code that ships, and reuses what the cell has compiled.
    let mut cargo = process::cargo(&workspace.root);
    cargo.args(["test", "--release", "--workspace", "--no-fail-fast"]);
    let mut total = Counts::default();
    for (mut command, summary) in [(cargo, CARGO_SUMMARY), (pytest(workspace, &cell, &tree)?, PYTEST_SUMMARY)]
    {
        let (success, output) =
            process::tee(command.env("WARPCELL_CELL", &tree).env("WARPCELL_XTASK", &xtask))?;
        total += count(&output, summary, success)?;
    }
    println!("\n{total}");
    ensure!(total.failed == 0, "not every test passed");
    Ok(())
}

/// A run of pytest that sees the cell's wheel as pip installs it.
fn pytest(workspace: &Workspace, cell: &Cell, tree: &Path) -> Result<Command> {
    let install = |folder: &Path| {
        let mut pip = process::pip("install");
        pip.args(["--quiet", "--no-compile", "--target"]).arg(folder).env("PIP_ROOT_USER_ACTION", "ignore");
        pip
    };
    let interpreter = process::output(process::python().arg("-VV"))?;
    let key = files::sha256(interpreter + &PYTHON_REQUIREMENTS.join(" "));
    let tools = workspace.cache.entry("python", &key, |folder| {
        process::progress("Downloading", PYTHON_REQUIREMENTS.join(" "));
        process::run(install(folder).args(PYTHON_REQUIREMENTS))
    })?;
    let package = workspace.root.join("target/python");
    files::remove_folder(&package)?;
    process::run(install(&package).arg(wheel::path(cell, tree)))?;

    let mut pytest = process::python();
    pytest.args(["-m", "pytest", "-rfEs", "crates/python/tests"]).current_dir(&workspace.root);
    pytest.env("PYTHONPATH", env::join_paths([package, tools])?);
    Ok(pytest)
}

/// Adds up a runner's summary lines. A run that failed with no count, as in a crash, is one failure.
fn count(output: &str, summary: &str, success: bool) -> Result<Counts> {
    let figure = Regex::new(r"(\d+) (passed|failed|error|skipped|ignored)")?;
    let mut counts = Counts::default();
    for found in Regex::new(summary)?.find_iter(output).flat_map(|line| figure.captures_iter(line.as_str())) {
        *match &found[2] {
            "passed" => &mut counts.passed,
            "failed" | "error" => &mut counts.failed,
            _ => &mut counts.skipped,
        } += found[1].parse::<u64>()?;
    }
    counts.failed = counts.failed.max((!success).into());
    Ok(counts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn summaries_add_up_and_a_crash_is_a_failure() {
        let cargo = "7 passed in a test's own output\ntest result: ok. 3 passed; 0 failed; 1 ignored\n\
                     test result: FAILED. 4 passed; 2 failed; 0 ignored\n";
        assert_eq!(count(cargo, CARGO_SUMMARY, false).unwrap().to_string(), "7 passed, 2 failed, 1 skipped");
        let pytest = "=== 1 failed, 5 passed, 2 skipped, 2 errors in 61.20s (0:01:01) ===";
        assert_eq!(
            count(pytest, PYTEST_SUMMARY, false).unwrap().to_string(),
            "5 passed, 3 failed, 2 skipped"
        );
        assert_eq!(
            count("Segmentation fault", PYTEST_SUMMARY, false).unwrap().to_string(),
            "0 passed, 1 failed"
        );
    }
}
