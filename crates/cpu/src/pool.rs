//! One pool of threads for the process.
//!
//! A decode step is many calls of tens of microseconds, about the cost of waking a thread. So the caller works
//! too, it never waits for a worker that has not begun, and workers spin briefly before they sleep.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{hint, process, ptr};

use warpcell_core::{Result, require};

use crate::Level;

/// The most threads that [`set_threads`] accepts.
pub const MAX_THREADS: usize = 4096;
/// About the time that a sleeping thread takes to wake, so spinning at most doubles the cost of a wait.
const SPIN: Duration = Duration::from_micros(50);

/// 0 until it is set or first needed.
static THREADS: AtomicUsize = AtomicUsize::new(0);
static POOL: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());

/// How many threads a call may use, its caller's included. At first, the CPUs that the process may run on.
pub fn threads() -> usize {
    if THREADS.load(Relaxed) == 0 {
        let cpus = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        // Losing to `set_threads` leaves its count, which is the one wanted.
        _ = THREADS.compare_exchange(0, cpus, Relaxed, Relaxed);
    }
    THREADS.load(Relaxed)
}

/// Sets [`threads`] for later calls from any thread.
pub fn set_threads(count: usize) -> Result<()> {
    require!((1..=MAX_THREADS).contains(&count), "threads", "is {count}, outside 1 to {MAX_THREADS}");
    THREADS.store(count, Relaxed);
    Ok(())
}

/// Calls `task` once with each index below `count`, starting them in order, and returns when all are done.
///
/// While the pool serves another call, the caller runs all of its tasks itself. A task's panic resumes here.
pub fn for_each(count: usize, task: impl Fn(usize) + Sync) {
    let helpers = threads().min(count).saturating_sub(1);
    let job =
        Job { task: &task, count, helpers, level: Level::current(), next: 0.into(), panic: None.into() };
    if helpers > 0 {
        Pool::of_this_process().share(&job);
    }
    job.drain();
    if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        panic::resume_unwind(payload);
    }
}

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    count: usize,
    helpers: usize,
    level: Level,
    next: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    fn drain(&self) {
        let indices =
            std::iter::repeat_with(|| self.next.fetch_add(1, Relaxed)).take_while(|&i| i < self.count);
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| indices.for_each(self.task))) {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    }
}

#[derive(Default)]
struct Pool {
    process: u32,
    /// Locked by the caller that the pool is serving.
    workers: Mutex<Vec<Thread>>,
    job: AtomicPtr<Job<'static>>,
    jobs_posted: AtomicUsize,
    /// Workers that may be using `job`.
    inside: AtomicUsize,
}

impl Pool {
    /// A forked child has its parent's pool in any state, and none of its threads, so it makes another.
    fn of_this_process() -> &'static Self {
        let (process, seen) = (process::id(), POOL.load(Acquire));
        // SAFETY: the pointer is null or a leaked pool.
        if let Some(pool) = unsafe { seen.as_ref() }.filter(|pool| pool.process == process) {
            return pool;
        }
        let fresh = Box::into_raw(Box::new(Self { process, ..Self::default() }));
        // Whichever thread's pool went in, the next look finds it.
        _ = POOL.compare_exchange(seen, fresh, SeqCst, Relaxed);
        Self::of_this_process()
    }

    /// Finishes `job` with the workers' help, unless they are taken.
    fn share(&'static self, job: &Job<'_>) {
        let Ok(mut workers) = self.workers.try_lock() else { return };
        for rank in workers.len()..job.helpers {
            // The job completes with however many threads the system allows.
            let Ok(worker) = thread::Builder::new().name("warpcell".into()).spawn(move || self.serve(rank))
            else {
                break;
            };
            workers.push(worker.thread().clone());
        }
        self.job.store(ptr::from_ref(job).cast_mut().cast(), SeqCst);
        self.jobs_posted.fetch_add(1, SeqCst);
        workers.iter().take(job.helpers).for_each(Thread::unpark);
        job.drain();
        self.job.store(ptr::null_mut(), SeqCst);
        wait_until(|| self.inside.load(SeqCst) == 0, Instant::now(), thread::yield_now);
    }

    fn serve(&self, rank: usize) {
        let (mut seen, mut idle_since) = (0, Instant::now());
        loop {
            wait_until(|| self.jobs_posted.load(SeqCst) != seen, idle_since, thread::park);
            seen = self.jobs_posted.load(SeqCst);
            self.inside.fetch_add(1, SeqCst);
            // SAFETY: `share` withdraws its job and then waits for `inside` to be 0, so a job seen here is alive.
            match unsafe { self.job.load(SeqCst).as_ref() } {
                // A worker that calls have no use for must not be kept spinning by them.
                Some(job) if rank >= job.helpers => {}
                job => {
                    job.inspect(|job| job.level.force(|| job.drain()));
                    idle_since = Instant::now();
                }
            }
            self.inside.fetch_sub(1, SeqCst);
        }
    }
}

fn wait_until(ready: impl Fn() -> bool, since: Instant, rest: fn()) {
    while !ready() {
        if since.elapsed() < SPIN { hint::spin_loop() } else { rest() }
    }
}
