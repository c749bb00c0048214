//! Runs `warpcell check` through a tree. A pass is remembered by the hash of every file in that tree.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::AddAssign;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::cell::Cell;
use crate::host::{self, Host};
use crate::{Workspace, files, process, tree};

#[derive(Clone, Copy, Default, Deserialize)]
pub struct Counts {
    pub passed: u64,
    pub failed: u64,
    pub skipped: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed += other.failed;
        self.skipped += other.skipped;
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} passed, {} failed", self.passed, self.failed)?;
        if self.skipped > 0 { write!(formatter, ", {} skipped", self.skipped) } else { Ok(()) }
    }
}

fn suite_file(sm: u32) -> String {
    format!("suite-sm{sm}.json")
}

/// Runs the full suite on the simulator for each of a cell's SMs, and writes the reports into `out`.
///
/// Each runs in a tree with only the host code and that SM's packs, so other cells share its verdict.
pub fn full_suites(
    workspace: &Workspace,
    cell: &Cell,
    host: &Host,
    parts: &[PathBuf],
    out: &Path,
) -> Result<()> {
    let tree = out.join("suite");
    for &sm in cell.sms() {
        tree::lay_out(cell, &[sm], host, parts, &tree)?;
        let report = run(workspace, cell, &tree, &format!("--device sim --sm {sm}"))?;
        files::remove_folder(&tree)?;
        files::write_json(&out.join(suite_file(sm)), &report)?;
    }
    Ok(())
}

/// Checks a finished tree, and installs the report, with the full suites' reports from `parts` in it.
pub fn installed_tree(workspace: &Workspace, cell: &Cell, parts: &[PathBuf], tree: &Path) -> Result<Counts> {
    let mut reports = BTreeMap::new();
    reports.insert("cpu".to_owned(), run(workspace, cell, tree, "--device cpu")?);
    if cell.gpu.is_some() {
        reports.insert("sim-quick".into(), run(workspace, cell, tree, "--device sim --quick")?);
    }
    for &sm in cell.sms() {
        reports.insert(format!("sim-sm{sm}"), files::read_json(&tree::find(parts, &suite_file(sm))?)?);
    }
    files::write_json(&tree.join(tree::REPORT), &reports)?;
    let mut total = Counts::default();
    for report in reports.values() {
        total += Counts::deserialize(report)?;
    }
    Ok(total)
}

fn run(workspace: &Workspace, cell: &Cell, tree: &Path, arguments: &str) -> Result<Value> {
    let key = files::sha256(serde_json::to_vec(&(arguments, files::hashes(tree, files::walk(tree, "")?)?))?);
    let title = format!("warpcell check {arguments}");
    let mut when = "earlier, on the same files".to_owned();
    let verdict = workspace.cache.entry("verdicts", &key, |folder| {
        process::progress("Checking", &title);
        let start = Instant::now();
        let mut command = host::runner(cell, &tree.join(tree::COMMAND));
        // The tree has to find its own packs and simulator.
        command.env_remove("WARPCELL_CELL").env_remove("WARPCELL_DRIVER");
        let report = process::output(command.arg("check").args(arguments.split(' ')).arg("--json"))?;
        let counts: Counts = serde_json::from_str(&report)?;
        ensure!(counts.passed > 0 && counts.failed == 0, "{counts}");
        when = format!("{:.1?}", start.elapsed());
        files::write(&folder.join("report.json"), report)
    });
    let verdict = verdict.with_context(|| format!("{} did not pass `{title}`", cell.name()))?;
    let report: Value = files::read_json(&verdict.join("report.json"))?;
    process::progress("Checked", format_args!("{title}: {} ({when})", Counts::deserialize(&report)?));
    Ok(report)
}
