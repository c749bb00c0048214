//! Which work shares scratch memory.

use std::collections::BTreeSet;
use std::{slice, thread};

use warpcell_core::{Error, Result};
use warpcell_cuda::{Graph, OwnedStream, Scratch, Stream};

use crate::{Machine, assert_refused};

const ZEROED_BYTES: usize = 4096;

fn scratch(stream: &Stream, bytes: usize) -> Scratch {
    let scratch = stream.with_scratch(ZEROED_BYTES, bytes, Ok).unwrap();
    // SAFETY: the mock's device addresses are the host's, and scratch is never freed.
    let zeroed = unsafe { slice::from_raw_parts(scratch.zeroed as *const u8, ZEROED_BYTES) };
    assert!(zeroed.iter().all(|&byte| byte == 0));
    scratch
}

fn captured(stream: &Stream, bytes: usize) -> (Graph, Scratch) {
    let mut seen = Vec::new();
    let graph = stream.capture(|| {
        seen.extend([scratch(stream, bytes), scratch(stream, bytes)]);
        Ok(())
    });
    assert_eq!(seen[0], seen[1]);
    (graph.unwrap(), seen[0])
}

#[test]
fn each_stream_has_one_slot() -> Result<()> {
    let gpu = Machine::new(&[]).gpu();
    // SAFETY: 0, 1 and 2 are the default streams.
    let [null, legacy, per_thread] = [0, 1, 2].map(|handle| unsafe { Stream::from_raw(gpu, handle) });
    let (first, second) = (OwnedStream::new(gpu)?, OwnedStream::new(gpu)?);
    let elsewhere = |stream: Stream| thread::spawn(move || scratch(&stream, 64)).join().unwrap();
    let mut slots = [null, per_thread, *first, *second].map(|stream| scratch(&stream, 64)).to_vec();
    assert_eq!([scratch(&legacy, 64), scratch(&per_thread, 64), elsewhere(*first)], slots[..3]);
    slots.push(elsewhere(per_thread));
    assert_eq!(slots.iter().flat_map(|slot| [slot.zeroed, slot.data]).collect::<BTreeSet<_>>().len(), 10);
    Ok(())
}

#[test]
fn a_slot_doubles_and_never_reuses_old_memory() {
    let stream = Stream::default_of(Machine::new(&[]).gpu());
    let addresses: BTreeSet<_> = (1..=1024).map(|kib| scratch(&stream, kib << 10).data).collect();
    assert_eq!(addresses.len(), 11);
    assert_refused(stream.with_scratch(ZEROED_BYTES, usize::MAX, Ok), &["scratch"]);
}

#[test]
fn a_graph_keeps_its_slot_until_it_is_gone() -> Result<()> {
    let stream = OwnedStream::new(Machine::new(&[]).gpu())?;
    let (first_graph, first) = captured(&stream, 64);
    let eager = scratch(&stream, 64);
    let (_second_graph, second) = captured(&stream, 64);
    assert_eq!(BTreeSet::from([first.data, eager.data, second.data]).len(), 3);
    drop(first_graph);
    assert_eq!(captured(&stream, 64).1, first);
    Ok(())
}

#[test]
fn zeroed_memory_is_cleared_after_a_failure() {
    let stream = Stream::default_of(Machine::new(&[]).gpu());
    let failed = stream.with_scratch::<()>(ZEROED_BYTES, 0, |scratch| {
        // SAFETY: the mock's device addresses are the host's.
        unsafe { (scratch.zeroed as *mut u32).write(3) };
        Err(Error::Device("the second launch failed".into()))
    });
    assert_refused(failed, &["second launch"]);
    scratch(&stream, 0);
}
