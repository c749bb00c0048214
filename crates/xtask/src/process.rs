//! Running other programs, and showing progress.

use std::fmt::Display;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Prints a line of progress in cargo's style. Standard output is kept for results.
pub fn progress(verb: &str, subject: impl Display) {
    eprintln!("{verb:>12} {subject}");
}

/// Runs a command and returns its standard output. Its standard error goes to the user.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output =
        command.stderr(Stdio::inherit()).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed ({})", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Runs a command with all its output shown as progress.
pub fn run(command: &mut Command) -> Result<()> {
    output(command.stdout(std::io::stderr())).map(drop)
}

pub fn python() -> Command {
    Command::new("python3")
}
