//! The pool is one for the process, so its tests are one function in a process of their own.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

use warpcell_cpu::{MAX_THREADS, for_each, set_threads, threads};

unsafe extern "C" {
    fn fork() -> i32;
    fn waitpid(process: i32, status: *mut i32, options: i32) -> i32;
    safe fn alarm(seconds: u32) -> u32;
    safe fn _exit(status: i32) -> !;
}

fn each_index_runs_once(count: usize) {
    let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
    for_each(count, |index| _ = runs[index].fetch_add(1, Ordering::Relaxed));
    assert!(runs.into_iter().all(|runs| runs.into_inner() == 1));
}

/// Returns only if every thread takes a task.
fn all_threads_meet() {
    let barrier = Barrier::new(threads());
    for_each(threads(), |_| _ = barrier.wait());
}

fn a_forked_child_gets_workers() {
    // SAFETY: the child uses only the allocator and the pool, and never returns.
    let child = unsafe { fork() };
    if child == 0 {
        alarm(60);
        all_threads_meet();
        _exit(0);
    }
    let mut status = -1;
    // SAFETY: `status` is ours to write.
    assert_eq!(unsafe { waitpid(child, &raw mut status, 0) }, child);
    assert_eq!(status, 0);
}

#[test]
fn the_pool_finishes_every_job() {
    assert!(set_threads(0).is_err() && set_threads(MAX_THREADS + 1).is_err());
    for count in [1, 5, 3] {
        set_threads(count).unwrap();
        all_threads_meet();
        (0..200).for_each(each_index_runs_once);
    }
    for_each(8, each_index_runs_once);
    thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| (0..200).for_each(each_index_runs_once))));
    assert!(panic::catch_unwind(|| for_each(8, |index| assert_ne!(index, 5))).is_err());
    all_threads_meet();
    a_forked_child_gets_workers();
}
