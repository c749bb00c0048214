//! Running other programs, and showing progress.

use std::env;
use std::fmt::Display;
use std::io::{BufRead, BufReader};
use std::path::Path;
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

/// Runs a command, showing its standard output as it comes. Returns whether it succeeded, and that output.
pub fn tee(command: &mut Command) -> Result<(bool, String)> {
    let program = command.get_program().display().to_string();
    let mut child =
        command.stdout(Stdio::piped()).spawn().with_context(|| format!("cannot run {program}"))?;
    let mut text = String::new();
    for line in BufReader::new(child.stdout.take().context("the pipe is closed")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned() + "\n";
        print!("{line}");
        text += &line;
    }
    Ok((child.wait()?.success(), text))
}

pub fn cargo(root: &Path) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(root);
    cargo
}

/// Sets a variable for a command, unless the user has set it.
pub fn default_variable(command: &mut Command, name: &str, value: &str) {
    command.env(name, env::var_os(name).unwrap_or(value.into()));
}

pub fn pip(subcommand: &str) -> Command {
    let mut pip = python();
    pip.args(["-m", "pip", subcommand, "--disable-pip-version-check"]);
    pip
}

pub fn python() -> Command {
    Command::new("python3")
}
