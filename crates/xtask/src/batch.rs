//! `cargo xtask matrix`: many cells, one table. Kernels and verdicts are cached, so a rerun resumes.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use regex_lite::Regex;

use crate::cell::{Cell, THIS_PLATFORM};
use crate::check::Counts;
use crate::{Workspace, build, host, process};

pub fn run(workspace: &Workspace, patterns: &[String], out: &Path) -> Result<()> {
    let cells = select(workspace, patterns)?;
    // Rust that does not compile would fail every cell alike.
    host::build(&workspace.root, &cells[0])?;
    let width = cells.iter().map(|cell| cell.name().len()).max().unwrap_or(0).max(4);
    let mut table = format!("\n{:width$}  result  seconds  cases\n", "cell");
    let mut total = Counts::default();
    for (index, cell) in cells.iter().enumerate() {
        let (name, start) = (cell.name(), Instant::now());
        process::progress("Cell", format_args!("{name} ({}/{})", index + 1, cells.len()));
        let (result, detail) = match build::cell(workspace, cell, &out.join(&name)) {
            Ok(counts) => {
                total.passed += 1;
                ("ok", counts.to_string())
            }
            Err(error) => {
                total.failed += 1;
                eprintln!("error: {error:#}");
                ("FAILED", error.to_string().replace('\n', " "))
            }
        };
        table += &format!("{name:width$}  {result:6}  {:7.1}  {detail}\n", start.elapsed().as_secs_f64());
    }
    println!("{table}\n{total}");
    ensure!(total.failed == 0, "not every cell passed");
    Ok(())
}

fn select(workspace: &Workspace, patterns: &[String]) -> Result<Vec<Cell>> {
    let named = workspace.matrix.cells_on(THIS_PLATFORM);
    if patterns.is_empty() {
        let one_for_each_pack = |cell: &Cell| {
            let plain =
                cell.gpu.as_ref().is_none_or(|gpu| gpu.sms.len() == 1 && gpu.nccl == gpu.toolkit.nccl[0]);
            plain && !cell.debug && !cell.is_cross()
        };
        return Ok(named.into_iter().filter(one_for_each_pack).collect());
    }
    let mut cells = Vec::new();
    for pattern in patterns {
        let matches = if pattern.contains('*') {
            let regex = Regex::new(&format!("^{}$", regex_lite::escape(pattern).replace(r"\*", ".*")))?;
            named.iter().filter(|cell| regex.is_match(&cell.name())).cloned().collect()
        } else {
            vec![workspace.cell(pattern)?]
        };
        ensure!(!matches.is_empty(), "no cell matches {pattern}: `cargo xtask cells` lists them");
        for cell in matches {
            if !cells.contains(&cell) {
                cells.push(cell);
            }
        }
    }
    Ok(cells)
}
