//! Runs cases on a target, in parallel.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use warpcell::cpu::Level;
use warpcell::cuda::Gpu;

use crate::{Case, Context, Outcome, Selection, Stop, Target, ensure};

const COVERAGE: &str = "pack/every-kernel-is-launched";

/// What to run, and how.
#[derive(Debug, Clone)]
pub struct Plan {
    /// Which cases.
    pub selection: Selection,
    /// Varies the data and the placing of pages.
    pub seed: u64,
    /// How many cases run at once.
    pub threads: usize,
    /// Starts no more cases after one has failed.
    pub stop_at_failure: bool,
}

/// How one case ended.
#[derive(Debug, Clone)]
pub struct Verdict {
    /// The case's name.
    pub name: String,
    /// Its result.
    pub outcome: Outcome,
    /// The time that it took.
    pub elapsed: Duration,
    /// Whether `--case` can run it alone.
    pub runs_alone: bool,
}

/// Runs the selected cases, and gives their verdicts in the list's order. `finished` sees each as it comes.
///
/// A full run on a GPU or the simulator ends with one more verdict: that every kernel of the pack was launched.
pub fn run(target: &Target, plan: &Plan, finished: impl Fn(&Verdict) + Sync) -> Vec<Verdict> {
    let cases = plan.selection.cases();
    let full_size = target.gpu().is_some() && !target.is_simulator() && !plan.selection.small;
    let (next, failures) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let run_one = |index: usize| {
        if plan.stop_at_failure && failures.load(Ordering::Relaxed) > 0 {
            return None;
        }
        let (case, start) = (&cases[index], Instant::now());
        let outcome = run_everywhere(case, target, plan.seed, full_size);
        failures.fetch_add(matches!(outcome, Err(Stop::Failed(_))).into(), Ordering::Relaxed);
        let verdict =
            Verdict { name: case.name.clone(), outcome, elapsed: start.elapsed(), runs_alone: true };
        finished(&verdict);
        Some((index, verdict))
    };
    let (exclusive, shared): (Vec<_>, Vec<_>) = (0..cases.len()).partition(|&index| cases[index].exclusive);
    let work = || {
        let claimed = std::iter::from_fn(|| shared.get(next.fetch_add(1, Ordering::Relaxed)).copied());
        claimed.filter_map(run_one).collect::<Vec<_>>()
    };
    let mut verdicts: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> =
            (0..plan.threads.clamp(1, cases.len().max(1))).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("panics are caught")).collect()
    });
    verdicts.extend(exclusive.into_iter().filter_map(run_one));
    verdicts.sort_by_key(|&(index, _)| index);
    let mut verdicts: Vec<_> = verdicts.into_iter().map(|(_, verdict)| verdict).collect();
    if let Some(gpu) = target.gpu().filter(|_| plan.selection.is_whole() && verdicts.len() == cases.len()) {
        let outcome = every_kernel_was_launched(gpu);
        verdicts.push(Verdict { name: COVERAGE.into(), outcome, elapsed: Duration::ZERO, runs_alone: false });
        verdicts.last().inspect(|verdict| finished(verdict));
    }
    verdicts
}

/// On the CPU a case runs once for each SIMD level.
fn run_everywhere(case: &Case, target: &Target, seed: u64, full_size: bool) -> Outcome {
    let once = || {
        let attempt = catch_unwind(AssertUnwindSafe(|| (case.run)(&Context::new(target, seed, full_size)?)));
        attempt.unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            Err(Stop::Failed(format!("panicked: {}", text.unwrap_or("with no message"))))
        })
    };
    if let Some(gpu) = target.gpu() {
        let outcome = once();
        if case.exclusive {
            // A case that stopped early must not leave its fault for the next one.
            let _ = gpu.synchronize();
            gpu.take_faults();
        }
        return outcome;
    }
    Level::available().try_for_each(|level| level.force(once).map_err(|stop| stop.during(level.name())))
}

fn every_kernel_was_launched(gpu: &'static Gpu) -> Outcome {
    let idle: Vec<_> = gpu.kernels()?.filter(|kernel| !kernel.was_launched()).collect();
    ensure(idle.is_empty(), format_args!("no case launched {idle:?}"))
}
