//! Dependent launches, which may start while the kernel before them still runs.

use std::collections::BTreeSet;
use std::ptr::null;

use warpcell_sim::Status::*;
use warpcell_sim::driver::*;

use crate::harness::*;

const WAIT: &str = "griddepcontrol.wait;";
const FILL: u32 = 0x0707_0707;

/// Runs a block of one thread for each of the buffer's first 128 words.
fn run_dependent(allowed: u64, body: &str) -> Outcome<[u32; WORDS]> {
    enter(0);
    let buffer = allocate(4 * WORDS);
    checked(unsafe { cuMemsetD8_v2(buffer, FILL as u8, 4 * WORDS as u64) })?;
    let attribute = LaunchAttribute { id: 6, value: [allowed; 8] };
    let config = LaunchConfig {
        grid: [128, 1, 1],
        block: [1; 3],
        shared_bytes: 0,
        stream: 0,
        attributes: &attribute,
        attribute_count: 1,
    };
    let function = kernel(&format!("mov.u32 a0, %ctaid.x; mad.wide.u32 word, a0, 4, buffer; {body}"));
    let arguments = [(&raw const buffer).cast()];
    checked(unsafe { cuLaunchKernelEx(Some(&config), function, arguments.as_ptr(), null()) })
        .map(|()| download(buffer))
}

#[test]
fn global_writes_and_copies_must_follow_the_wait() {
    for access in [
        "st.u32 [word], r;",
        "red.global.add.u32 [word], 1;",
        "cp.async.ca.shared.global [own], [word], 4;",
        "mbarrier.init.shared.b64 [signal], 1;
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [buffer], 16, [signal];",
    ] {
        run_dependent(1, &format!("{WAIT} {access}")).unwrap();
        run_dependent(0, &format!("{access} {WAIT}")).unwrap();
        assert_fails(
            run_dependent(1, &format!("{access} {WAIT}")),
            LaunchFailed,
            "before griddepcontrol.wait",
        );
    }
    run_dependent(1, &format!(".local .b32 depot; st.local.u32 [depot], r; st.shared.u32 [own], r; {WAIT}"))
        .unwrap();
}

#[test]
fn early_loads_are_sometimes_stale_and_repeatably_so() {
    let load = "ld.global.u32 r, [buffer+1000];";
    assert_eq!(run_dependent(1, &format!("{WAIT} {load}")).unwrap(), [FILL; WORDS]);
    let early = run_dependent(1, &format!("{load} {WAIT}")).unwrap();
    assert_eq!(early, run_dependent(1, &format!("{load} {WAIT}")).unwrap());
    let seen = BTreeSet::from(early);
    assert!(seen.len() > 2 && seen.iter().any(|value| (1..=3).contains(&value.abs_diff(FILL))), "{seen:x?}");
    let twice = run_dependent(1, &format!("{load} mov.u32 a1, r; {load} xor.b32 r, r, a1; {WAIT}")).unwrap();
    assert_eq!(twice[..128], [0; 128]);
    assert_fails(
        run_dependent(1, &format!("ld.global.u32 r, [buffer+1024]; {WAIT}")),
        IllegalAddress,
        "out-of-bounds",
    );
}
