//! `warpcell bench`.

mod cases;
mod clock;
mod memory;
mod plot;
mod problem;
mod workload;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clock::Clock;
use problem::Problem;
use serde::Serialize;
use warpcell_conformance::{Target, simulated_packs};
use workload::Workload;

use crate::device::{Device, describe, simulated_cell};
use crate::output::{create, print_json};

#[derive(clap::Args)]
#[command(
    after_help = "Each result is first compared with an f64 reference. The exit status is 1 if a case is wrong or \
                        cannot run, and 2 if the benchmark cannot start."
)]
pub struct Options {
    /// A CSV file with the columns name, kind, q_heads, kv_heads, head_dim, kv_dtype and lengths, and optionally one for each
    /// other shape flag [default: the built-in cases]
    #[arg(value_name = "CASES.csv")]
    cases: Option<PathBuf>,
    /// cuda, cuda:N or cpu; sim is a dry run, whose times mean nothing
    #[arg(long, default_value = "cuda")]
    device: Device,
    /// Run the case with this name, or else those whose names contain it; may be repeated, or joined by commas
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<String>,
    /// Put an ordinary empty kernel between calls, so that none overlaps the last, and subtract its time
    #[arg(long)]
    isolated: bool,
    /// Do not measure the time to read each cache
    #[arg(long, conflicts_with = "svg")]
    no_read_limit: bool,
    /// Divide each request's keys into this many parts, where the planner would choose
    #[arg(long, value_name = "N")]
    splits: Option<usize>,
    /// How many timed rounds the median is taken over
    #[arg(long, default_value_t = 15, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    replays: u32,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Draw each case's share of the read limit
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    shape: Option<Workload>,
}

#[derive(Serialize)]
struct Measurement {
    name: String,
    bytes: usize,
    microseconds: f64,
    gigabytes_per_second: f64,
    teraflops: f64,
    read_microseconds: Option<f64>,
    share_of_read_limit: Option<f64>,
}

impl Measurement {
    fn new(
        name: String,
        bytes: usize,
        flops: f64,
        microseconds: f64,
        read_microseconds: Option<f64>,
    ) -> Self {
        Self {
            name,
            bytes,
            microseconds,
            gigabytes_per_second: bytes as f64 / microseconds / 1e3,
            teraflops: flops / microseconds / 1e6,
            read_microseconds,
            share_of_read_limit: read_microseconds.map(|read| read / microseconds),
        }
    }

    fn line(&self, name_width: usize) -> String {
        let Self { name, microseconds, gigabytes_per_second, teraflops, .. } = self;
        let mut line =
            format!("{name:<name_width$} {microseconds:>9.2} {gigabytes_per_second:>7.1} {teraflops:>7.2}");
        let limit = self.read_microseconds.zip(self.share_of_read_limit);
        line.extend(limit.map(|(read, share)| format!(" {read:>9.2} {:>5.0}%", 100.0 * share)));
        line
    }
}

#[derive(Serialize)]
struct Failure {
    name: String,
    reason: String,
}

#[derive(Serialize)]
struct Report {
    device: String,
    isolated: bool,
    cases: Vec<Measurement>,
    failures: Vec<Failure>,
}

fn choose_workloads(options: &Options) -> Result<Vec<Workload>> {
    if let Some(shape) = &options.shape {
        return shape.validate().map(|()| vec![shape.clone()]);
    }
    let all = cases::read(options.cases.as_deref())?;
    let mut chosen = vec![options.only.is_empty(); all.len()];
    for wanted in &options.only {
        let exact = all.iter().any(|case| case.name == *wanted);
        let matches = |case: &Workload| if exact { case.name == *wanted } else { case.name.contains(wanted) };
        let names = || all.iter().map(|case| case.name.as_str()).collect::<Vec<_>>().join(", ");
        ensure!(all.iter().any(matches), "no case has {wanted:?} in its name; the cases are {}", names());
        chosen.iter_mut().zip(&all).for_each(|(chosen, case)| *chosen |= matches(case));
    }
    Ok(all.into_iter().zip(chosen).filter_map(|(case, chosen)| chosen.then_some(case)).collect())
}

fn open(device: Device) -> Result<Target> {
    Ok(match device {
        Device::Cpu => Target::cpu(),
        Device::Cuda(ordinal) => Target::cuda(ordinal)?,
        Device::Sim => {
            let cell = simulated_cell()?;
            Target::simulator(&cell, simulated_packs(&cell)?.into_keys().max().unwrap_or_default(), 0)?
        }
    })
}

fn time_attention(clock: &Clock, workload: &Workload, splits: Option<usize>) -> Result<f64> {
    let copies = clock.copies(workload.bytes());
    let problem = Problem::new(clock.gpu(), workload, copies, splits)?;
    problem.call(clock.executor(), 0)?;
    clock.finish()?;
    problem.spot_check(clock.executor().device()).context("wrong result")?;
    clock.microseconds(copies, |copy| problem.call(clock.executor(), copy))
}

pub fn run(options: &Options) -> Result<ExitCode> {
    ensure!(
        !options.isolated || options.device != Device::Cpu,
        "--isolated is for GPUs: CPU calls never overlap"
    );
    let (workloads, target) = (choose_workloads(options)?, open(options.device)?);
    let (svg, clock) = (
        create(options.svg.as_deref())?,
        Clock::new(target.gpu(), options.isolated, options.replays as usize)?,
    );
    let mut report = Report {
        device: describe(&target)?,
        isolated: options.isolated,
        cases: Vec::new(),
        failures: Vec::new(),
    };
    let width = workloads.iter().map(|workload| workload.name.chars().count()).fold(4, usize::max);
    let print = |line: String| if options.json { Ok(()) } else { writeln!(io::stdout(), "{line}") };
    let limit_heads = if options.no_read_limit { "" } else { "   read us  share" };
    print(format!("On {}\n{:<width$}        us    GB/s TFLOP/s{limit_heads}", report.device, "case"))?;
    let mut read_limits = BTreeMap::new();
    for workload in &workloads {
        let (name, bytes) = (workload.name.clone(), workload.bytes());
        let mut measure = || {
            let microseconds = time_attention(&clock, workload, options.splits)?;
            if !options.no_read_limit && !read_limits.contains_key(&bytes) {
                read_limits.insert(bytes, clock.read_limit(bytes)?);
            }
            anyhow::Ok(Measurement::new(
                name.clone(),
                bytes,
                workload.flops(),
                microseconds,
                read_limits.get(&bytes).copied(),
            ))
        };
        match measure() {
            Ok(measurement) => {
                print(measurement.line(width))?;
                report.cases.push(measurement);
            }
            Err(error) => {
                eprintln!("{name:<width$} FAILED: {error:#}");
                report.failures.push(Failure { name, reason: format!("{error:#}") });
            }
        }
    }
    if let Some(mut file) = svg {
        file.write_all(plot::svg(&report.device, &report.cases).as_bytes())?;
    }
    if options.json {
        print_json(&report)?;
    }
    Ok(if report.failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
