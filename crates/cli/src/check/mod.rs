//! `warpcell check`.

mod report;

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;
use std::{env, thread};

use anyhow::{Result, ensure};
use report::{Report, Run};
use warpcell::cuda::Runtime;
use warpcell_conformance::{Plan, Selection, Stop, Target, Verdict, simulated_packs};

use crate::device::{Device, describe, simulated_cell};
use crate::output::{create, print_json, shell_word};

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is 0 if no case failed, 1 if one did, and 2 if the check could not run."
)]
pub struct Options {
    /// cpu, cuda, cuda:N or sim [default: cpu, and in a CUDA cell also cuda, or sim where there is no GPU]
    #[arg(long)]
    device: Option<Device>,
    /// The pack that the simulator runs [default: each of the cell's]
    #[arg(long, value_name = "N")]
    sm: Option<u32>,
    /// Run only the few cases that show that an installation works
    #[arg(long)]
    quick: bool,
    /// Keep every case small, for slow tools such as racecheck
    #[arg(long)]
    small: bool,
    /// Run the case with this name, or else those whose names contain it; may be repeated
    #[arg(long = "case", value_name = "NAME")]
    cases: Vec<String>,
    /// Varies the data, the placing of pages, and the simulator's order of blocks and warps
    #[arg(long, default_value_t = 0, value_name = "N")]
    seed: u32,
    /// How many cases run at once [default: the number of cores]
    #[arg(long, short, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Start no more cases after a failure
    #[arg(long)]
    fail_fast: bool,
    /// Print the names of the selected cases, and run nothing
    #[arg(long, conflicts_with_all = ["json", "junit"])]
    list: bool,
    /// Print every case, with its time
    #[arg(long, short)]
    verbose: bool,
    /// Print the verdicts as JSON, which has no timings
    #[arg(long)]
    json: bool,
    /// Write the verdicts to a file as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
}

/// The devices to check, each with the SM that it simulates, if it does.
fn choose_devices(options: &Options) -> Result<Vec<(Device, Option<u32>)>> {
    let has_packs = || warpcell::cuda::cell().is_some_and(|cell| simulated_packs(&cell).is_ok());
    let devices = match options.device {
        Some(device) => vec![device],
        None if options.sm.is_some() => vec![Device::Sim],
        None if !has_packs() => vec![Device::Cpu],
        None if Runtime::system().is_ok_and(|runtime| !runtime.is_simulator()) => {
            vec![Device::Cpu, Device::Cuda(0)]
        }
        None => {
            eprintln!("No GPU is usable (`warpcell info` says why), so the simulator runs the CUDA kernels.");
            vec![Device::Cpu, Device::Sim]
        }
    };
    ensure!(
        options.sm.is_none() || devices == [Device::Sim],
        "--sm chooses the simulator's pack, so it needs --device sim"
    );
    let mut chosen: Vec<_> =
        devices.iter().filter(|&&device| device != Device::Sim).map(|&device| (device, None)).collect();
    if devices.contains(&Device::Sim) {
        let sms: Vec<_> = simulated_packs(&simulated_cell()?)?.into_keys().collect();
        if let Some(sm) = options.sm {
            ensure!(sms.contains(&sm), "the cell has no pack for SM {sm}; it has {sms:?}");
        }
        chosen.extend(options.sm.map_or(sms, |sm| vec![sm]).into_iter().map(|sm| (Device::Sim, Some(sm))));
    }
    Ok(chosen)
}

/// The command that repeats a run, to which `--case` can be added.
fn rerun_command(options: &Options, cell: Option<&Path>, device: Device, sm: Option<u32>) -> String {
    let program = env::args_os().next().unwrap_or("warpcell".into());
    let mut command = format!("{} check --device {device}", shell_word(&program.to_string_lossy()));
    command.extend(cell.map(|cell| format!(" --cell {}", shell_word(&cell.to_string_lossy()))));
    command.extend(sm.map(|sm| format!(" --sm {sm}")));
    command.extend(options.small.then_some(" --small"));
    command + &format!(" --seed {}", options.seed)
}

fn show(verdict: &Verdict, rerun: &str, verbose: bool) {
    let Verdict { name, outcome, elapsed, runs_alone } = verdict;
    match outcome {
        Err(Stop::Failed(reason)) => {
            let case = if *runs_alone { format!(" --case {}", shell_word(name)) } else { String::new() };
            eprintln!("FAILED  {name}\n  {}\n  rerun: {rerun}{case}", reason.replace('\n', "\n  "));
        }
        Err(Stop::Skipped(reason)) if verbose => eprintln!("skipped {name}: {reason}"),
        Ok(()) if verbose => eprintln!("passed  {name} {} ms", elapsed.as_millis()),
        _ => {}
    }
}

pub fn run(options: &Options, cell: Option<&Path>) -> Result<ExitCode> {
    let selection = Selection { quick: options.quick, small: options.small, names: options.cases.clone() };
    for name in &options.cases {
        let alone = Selection { names: vec![name.clone()], ..selection.clone() };
        let quick = if options.quick { " quick" } else { "" };
        ensure!(
            !alone.cases().is_empty(),
            "no{quick} case has {name:?} in its name; `warpcell check --list` prints them"
        );
    }
    if options.list {
        selection.cases().iter().try_for_each(|case| writeln!(io::stdout(), "{}", case.name))?;
        return Ok(ExitCode::SUCCESS);
    }
    let threads = options.jobs.or(thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
    let plan = Plan { selection, seed: options.seed.into(), threads, stop_at_failure: options.fail_fast };
    let (devices, junit) = (choose_devices(options)?, create(options.junit.as_deref())?);
    let mut runs = Vec::new();
    for (device, sm) in devices {
        let target = match (device, sm) {
            (_, Some(sm)) => Target::simulator(&simulated_cell()?, sm, plan.seed)?,
            (Device::Cuda(ordinal), _) => Target::cuda(ordinal)?,
            _ => Target::cpu(),
        };
        let (start, rerun) = (Instant::now(), rerun_command(options, cell, device, sm));
        eprintln!("Checking {} cases on {}", plan.selection.cases().len(), describe(&target)?);
        let verdicts =
            warpcell_conformance::run(&target, &plan, |verdict| show(verdict, &rerun, options.verbose));
        let pack = target.gpu().map(|gpu| gpu.pack()).transpose()?.map(|pack| pack.name());
        let run = Run::new(device, pack, verdicts);
        if !options.json {
            writeln!(io::stdout(), "{} in {:.1} s", run.summary(), start.elapsed().as_secs_f64())?;
            for (reason, count) in run.skips() {
                writeln!(io::stdout(), "  {count} skipped: {reason}")?;
            }
        }
        let stop = options.fail_fast && run.tally.failed > 0;
        runs.push(run);
        if stop {
            break;
        }
    }
    let report = Report::new(&plan, runs);
    if let Some(mut file) = junit {
        file.write_all(report.junit().as_bytes())?;
    }
    if options.json {
        print_json(&report)?;
    }
    Ok(if report.tally.failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
