//! What the driver refuses, and its memory, contexts and graphs.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering};

use warpcell_sim::Status::*;
use warpcell_sim::driver::*;

use crate::harness::*;

const THREAD_LOCAL: u32 = 1;
const RELAXED: u32 = 2;

fn capturing_stream() -> Handle {
    let stream = output(|stream| unsafe { cuStreamCreate(stream, 1) }).unwrap();
    checked(unsafe { cuStreamBeginCapture_v2(stream, THREAD_LOCAL) }).unwrap();
    stream
}

#[test]
fn what_is_not_understood_is_refused_with_its_line() {
    enter(0);
    for (body, words) in [
        ("frobnicate.u32 r, r;", "unknown instruction frobnicate"),
        ("add.cc.u32 r, r, r;", "unknown modifier .cc"),
        ("ld.global.mmio.u32 r, [word];", "unknown modifier .mmio"),
        ("add.u32 r, r, r, r;", "too many operands"),
        ("add.u32 r, r, a8;", "unknown name a8"),
        ("bra nowhere;", "unknown label nowhere"),
        ("cvt.rz.f16.f32 r, r;", "expected one of the modifiers"),
    ] {
        assert_fails(
            load(&source("sm_90a", body)),
            InvalidPtx,
            &format!("PTX line {BODY_LINE} `{body}`: {words}"),
        );
    }
    assert_fails(load(&source("sm_90", "wgmma.fence.sync.aligned;")), InvalidPtx, "needs sm_90a");
    assert_fails(load(&source("sm_80", "")), NoBinaryForGpu, "sm_80 does not run on SM 90");
    assert_fails(load("\x7fELF"), InvalidImage, "cubins");
}

#[test]
fn damaged_text_never_panics() {
    enter(0);
    let text = source(
        "sm_90a",
        "{ .local .b8 s[4]; mov.b64 {a0, a1}, x; l: @!p bra l; ld.v2.u32 {a0, a1}, [x+-8]; }",
    );
    let mut rng = fastrand::Rng::with_seed(1);
    for at in 0..text.len() {
        let stray = rng.choice(["", "é", "{", "}", ";", ",", ".", "0", "\"", "/*", "<", "9999999"]).unwrap();
        for damaged in [text[..at].to_owned(), [&text[..at], stray, &text[at + 1..]].concat()] {
            assert!(!matches!(load(&damaged), Err((Unknown, _))), "{damaged}");
        }
    }
}

#[test]
fn launches_keep_to_the_device_and_the_kernel() {
    enter(0);
    let (function, buffer) = (kernel(""), allocate(4 * WORDS));
    assert_fails(launch(function, [0, 32, 0], 0, buffer), InvalidValue, "grid");
    assert_fails(launch(function, [1, 257, 0], 0, buffer), InvalidValue, "over 256 threads");
    assert_fails(launch(function, [1, 32, 48 << 10], 0, buffer), InvalidValue, "dynamic shared memory");
    assert_fails(
        checked(unsafe { cuFuncSetAttribute(function, 8, 227 << 10) }),
        InvalidValue,
        "dynamic shared memory",
    );
    checked(unsafe { cuFuncSetAttribute(function, 8, 200 << 10) }).unwrap();
    launch(function, [1, 32, 200 << 10], 0, buffer).unwrap();
    assert_fails(checked(unsafe { warpcell_sim_configure(80, 0, 2, 1) }), IllegalState, "after cuInit");
}

#[test]
fn devices_keep_their_memory_and_kernels_apart() {
    enter(0);
    let (on_first, buffer) = (kernel(""), allocate(4 * WORDS));
    let pinned = output(|address| unsafe { cuMemHostAlloc(address, 4 * WORDS, 3) }).unwrap();
    enter(1);
    let on_second = kernel("");
    assert_fails(launch(on_first, [1, 32, 0], 0, buffer), InvalidHandle, "another device");
    assert_fails(launch(on_second, [1, 32, 0], 0, buffer), IllegalAddress, "memory of device 0");
    launch(on_second, [1, 32, 0], 0, pinned).unwrap();
    checked(unsafe { cuCtxSetCurrent(0) }).unwrap();
    assert_fails(launch(on_second, [1, 32, 0], 0, pinned), InvalidContext, "no context");
}

#[test]
fn memory_starts_as_garbage_and_may_be_sparse() {
    enter(0);
    assert!(download(allocate(4 * WORDS)).into_iter().all(|word| f32::from_bits(word).is_nan()));
    let (cache, far) = (allocate(12 << 30), 10 << 30);
    launch(kernel("mov.u32 r, t;"), [1, 32, 0], 0, cache + far).unwrap();
    assert_eq!(download(cache + far)[31], 31);
    assert_fails(checked(unsafe { cuMemsetD8_v2(cache + far, 0, 3 << 30) }), InvalidValue, "out-of-bounds");
    checked(unsafe { cuMemFree_v2(cache) }).unwrap();
    assert_fails(launch(kernel(""), [1, 32, 0], 0, cache + (1 << 30)), IllegalAddress, "out-of-bounds");
    assert_fails(output(|address| unsafe { cuMemAlloc_v2(address, 81 << 30) }), OutOfMemory, "free");
}

#[test]
fn a_graph_replays_its_launches_and_keeps_its_objects() {
    static DESTROYED: AtomicU32 = AtomicU32::new(0);
    extern "C" fn destroy(_: *mut c_void) {
        DESTROYED.fetch_add(1, Ordering::Relaxed);
    }
    enter(0);
    let (function, buffer) = (kernel("ld.global.u32 r, [word]; add.u32 r, r, 1;"), allocate(4 * WORDS));
    let before = download(buffer)[0];
    let stream = capturing_stream();
    launch(function, [1, 1, 0], stream, buffer).unwrap();
    let graph = output(|graph| unsafe { cuStreamEndCapture(stream, graph) }).unwrap();
    let object =
        output(|object| unsafe { cuUserObjectCreate(object, std::ptr::null_mut(), Some(destroy), 1, 1) });
    checked(unsafe { cuGraphRetainUserObject(graph, object.unwrap(), 1, 1) }).unwrap();
    let executable =
        output(|executable| unsafe { cuGraphInstantiateWithFlags(executable, graph, 0) }).unwrap();
    checked(unsafe { cuGraphDestroy(graph) }).unwrap();
    for replays in 0..3 {
        assert_eq!((download(buffer)[0], DESTROYED.load(Ordering::Relaxed)), (before + replays, 0));
        checked(unsafe { cuGraphLaunch(executable, stream) }).unwrap();
    }
    checked(unsafe { cuGraphExecDestroy(executable) }).unwrap();
    assert_eq!(DESTROYED.load(Ordering::Relaxed), 1);
}

#[test]
fn allocating_or_synchronising_spoils_a_capture() {
    enter(0);
    let try_allocating = || output(|address| unsafe { cuMemAlloc_v2(address, 16) });
    let end = |stream| output(|graph| unsafe { cuStreamEndCapture(stream, graph) });

    let stream = capturing_stream();
    assert_fails(try_allocating(), CaptureUnsupported, "allocating");
    assert_fails(end(stream), CaptureInvalidated, "spoilt");

    let stream = capturing_stream();
    assert_fails(checked(unsafe { cuStreamSynchronize(stream) }), CaptureUnsupported, "synchronising");
    assert_fails(end(stream), CaptureInvalidated, "spoilt");

    let (stream, mut mode) = (capturing_stream(), RELAXED);
    checked(unsafe { cuThreadExchangeStreamCaptureMode(Some(&mut mode)) }).unwrap();
    try_allocating().unwrap();
    end(stream).unwrap();
}
