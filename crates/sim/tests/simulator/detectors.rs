//! Each fault that a lucky GPU run hides, beside the same kernel without it.

use warpcell_sim::Status::{self, *};

use crate::harness::*;

/// `body` is right; with the part in `<<` and `>>` left out it is not. Grids vary the order of warps.
#[track_caller]
fn needs(threads: u32, body: &str, status: Status, words: &str) {
    let [before, part, after] = body.split("<<").flat_map(|text| text.split(">>")).collect::<Vec<_>>()[..]
    else {
        panic!("no marked part");
    };
    for blocks in 1..=8 {
        run(blocks, threads, &[before, part, after].concat()).unwrap();
        assert_fails(run(blocks, threads, &[before, after].concat()), status, words);
    }
}

#[test]
fn a_report_names_the_kernel_block_thread_and_line() {
    let body = "mov.u32 a0, %ctaid.x; setp.eq.and.u32 p, a0, 2, !first;\n @p ld.global.u32 r, [word+1004];";
    let report = format!(
        "kernel test, block [2, 0, 0], thread [5, 0, 0], PTX line {} `@p ld.global.u32 r, [word+1004];`: \
         out-of-bounds global access of 4 bytes at offset 1024 of an allocation of 1024 bytes",
        BODY_LINE + 1
    );
    assert_eq!(run(4, 32, body), Err((IllegalAddress, report)));
}

#[test]
fn strays_are_caught_in_every_space() {
    for (body, words) in [
        ("st.global.u8 [word+-1], r;", "offset -1 of"),
        ("ld.u32 r, [0];", "near no allocation"),
        ("st.shared.u32 [own+4104], r;", "shared access"),
        ("ld.shared.u32 r, [0];", "shared access"),
        (".local .b32 depot[2]; st.local.u32 [depot+16], r;", "local access"),
        ("ld.param.u32 r, [pointer+8];", "parameter access"),
        ("cvta.param.u64 x, pointer; st.u32 [x], r;", "cannot be written"),
        ("cp.async.ca.shared.global [own], [buffer+1024], 16, 1;", "offset 1024 of"),
    ] {
        assert_fails(run(1, 32, body), IllegalAddress, words);
    }
    run(1, 32, "cp.async.cg.shared.global [own], [0], 16, 0; prefetch.global.L2 [0];").unwrap();
}

#[test]
fn misalignment_is_caught() {
    for body in [
        "ld.global.v2.u32 {a0, a1}, [word];",
        "st.shared.u32 [own+2], r;",
        "cp.async.cg.shared.global [own], [word], 16;",
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r}, [own+8];",
        "cp.async.bulk.prefetch.L2.global [buffer], 24;",
        "cp.async.bulk.prefetch.L2.global [buffer+8], 32;",
    ] {
        assert_fails(run(1, 32, body), MisalignedAddress, "");
    }
}

#[test]
fn shared_memory_must_be_written_before_it_is_read() {
    needs(
        32,
        "st.shared.u16 [own], r; <<st.shared.u16 [own+2], r;>> ld.shared.u32 r, [own];",
        LaunchFailed,
        "nothing wrote",
    );
    needs(32, "<<st.shared.u32 [own], r;>> atom.shared.add.u32 r, [own], 1;", LaunchFailed, "nothing wrote");
}

#[test]
fn what_one_block_wrote_does_not_count_for_the_next() {
    let body = "atom.global.add.u32 a0, [buffer+4], 1; setp.eq.u32 p, a0, 0; @p st.shared.u32 [tile], r; ld.shared.u32 r, [tile];";
    run(1, 1, body).unwrap();
    assert_fails(run(2, 1, body), LaunchFailed, "nothing wrote");
}

#[test]
fn warps_need_a_barrier_between_their_accesses() {
    let start = "st.shared.u32 [own], t; bar.sync 0; xor.b32 a0, own, 512;";
    for accesses in [
        "st.shared.u32 [own], 99; <<bar.sync 0;>> ld.shared.u32 r, [a0];",
        "ld.shared.u32 r, [a0]; <<bar.sync 0;>> st.shared.u8 [own+1], 99;",
        "st.shared.u32 [own], 98; <<bar.sync 0;>> st.shared.u32 [a0], 99;",
        "red.shared.add.u32 [tile], 1; bar.warp.sync -1; <<bar.sync 0;>> ld.shared.u32 r, [tile];",
    ] {
        needs(64, &format!("{start} {accesses}"), LaunchFailed, "race");
    }
}

#[test]
fn lanes_need_a_barrier_too_and_a_shuffle_is_none() {
    let body = "st.shared.u32 [own], t; shfl.sync.bfly.b32 a0, own, 1, 31, -1; <<bar.warp.sync -1;>> ld.shared.u32 r, [a0];";
    needs(32, body, LaunchFailed, "no barrier between them");
    let body = "@first st.shared.u32 [tile], t; <<bar.warp.sync -1;>> ld.shared.u32 r, [tile];";
    needs(32, body, LaunchFailed, "thread [1, 0, 0]");
    let body = "@first st.shared.u32 [tile], t; bar.warp.sync -1; ld.shared.u32 r, [tile];
        <<bar.warp.sync -1;>> @first st.shared.u32 [tile], 1;";
    needs(32, body, LaunchFailed, "reads at PTX line");
}

#[test]
fn neighbouring_bytes_and_equal_values_do_not_race() {
    run(
        1,
        64,
        "add.u32 a0, t, tile; st.shared.u8 [a0], t; st.shared.u32 [tile+64], 7; ld.shared.u8 r, [a0];",
    )
    .unwrap();
    assert_fails(run(1, 32, "st.shared.u32 [tile], t;"), LaunchFailed, "race");
}

#[test]
fn a_named_barrier_orders_only_those_who_wait_at_it() {
    let body = "setp.lt.u32 p, t, 32; st.shared.u32 [own], t; bar.sync 0; st.shared.u32 [own], t;
        @p bar.arrive 1, 64; @!p bar.sync 1, 64; @!p ld.shared.u32 r, [tile];
        <<bar.sync 0;>> @p ld.shared.u32 r, [tile+512];";
    needs(64, body, LaunchFailed, "race");
}

#[test]
fn a_copy_must_be_waited_for_and_published() {
    let copy = "cp.async.cg.shared.global [own], [buffer+512], 16;";
    for rest in [
        "cp.async.commit_group; <<cp.async.wait_group 0;>> ld.shared.u32 r, [own];",
        "<<cp.async.commit_group;>> cp.async.wait_group 0; ld.shared.u32 r, [own];",
        "cp.async.commit_group; <<cp.async.commit_group;>> cp.async.wait_group 1; ld.shared.u32 r, [own];",
        "<<cp.async.wait_all;>> st.shared.u32 [own], 1;",
        "<<cp.async.wait_all;>> bar.sync 0; ld.shared.u32 r, [tile];",
        "bar.sync 0; cp.async.wait_all; <<bar.warp.sync -1;>> ld.shared.u32 r, [tile];",
    ] {
        needs(32, &format!("{copy} {rest}"), LaunchFailed, "asynchronous copy");
    }
}

const WAIT: &str = "again: mbarrier.try_wait.parity.shared.b64 p, [signal], 0; @!p bra again;";

#[test]
fn an_mbarrier_publishes_copies_to_those_who_wait() {
    let body = format!(
        "@first mbarrier.init.shared.b64 [signal], 64; bar.sync 0; cp.async.cg.shared.global [own], [buffer+512], 16;
        cp.async.mbarrier.arrive.noinc.shared.b64 [signal]; bar.sync 0; <<{WAIT}>> ld.shared.u32 r, [tile];"
    );
    needs(64, &body, LaunchFailed, "asynchronous copy");
    let body = format!(
        "@first mbarrier.init.shared.b64 [signal], 1; @first mbarrier.arrive.expect_tx.shared.b64 _, [signal], 1024;
        @first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [buffer], 1024, [signal];
        bar.sync 0; <<{WAIT}>> ld.shared.u32 r, [own];"
    );
    needs(64, &body, LaunchFailed, "bulk copy");
    let body = "<<@first mbarrier.init.shared.b64 [signal], 32;>> bar.sync 0; mbarrier.arrive.shared.b64 _, [signal];";
    needs(32, body, LaunchFailed, "no mbarrier");
}

#[test]
fn wgmma_needs_a_proxy_fence_before_and_a_wait_after() {
    let body = |fence: &str, wait: &str| {
        format!(
            "st.shared.v4.u32 [own], {{0, 0, 0, 0}}; {fence} bar.sync 0; mov.b64 x, 0x800080040;
            wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{a0, a1, a2, a3}}, x, x, 0, 1, 1, 0, 0;
            wgmma.commit_group.sync.aligned; {wait} bar.sync 0; st.shared.u32 [own], 1;"
        )
    };
    needs(
        128,
        &body("<<fence.proxy.async;>>", "wgmma.wait_group.sync.aligned 0;"),
        LaunchFailed,
        "proxy fence",
    );
    needs(
        128,
        &body("fence.proxy.async;", "<<wgmma.wait_group.sync.aligned 0;>>"),
        LaunchFailed,
        "a wgmma of warp",
    );
}

#[test]
fn deadlocks_are_reported() {
    needs(
        64,
        "setp.lt.u32 p, t, 32; @p bar.sync 1, 64; <<@!p bar.arrive 1, 64;>>",
        LaunchTimeout,
        "deadlock",
    );
    needs(
        32,
        "@first bra skip; bar.sync 0; skip: <<@first exit;>> bar.warp.sync -1;",
        LaunchTimeout,
        "thread 0 is at",
    );
    let body = format!(
        "@first mbarrier.init.shared.b64 [signal], 64; bar.sync 0; <<@first bra all;>> @first bra wait;
        all: mbarrier.arrive.shared.b64 _, [signal]; wait: {WAIT}"
    );
    needs(64, &body, LaunchTimeout, "deadlock");
}

#[test]
fn a_warp_instruction_needs_the_lanes_that_it_names() {
    assert_fails(
        run(1, 32, "shfl.sync.idx.b32 r, t, 0, 31, 0xffff;"),
        IllegalInstruction,
        "thread [16, 0, 0]",
    );
    let body = "@first exit; movmatrix.sync.aligned.m8n8.trans.b16 r, t;";
    assert_fails(run(1, 32, body), IllegalInstruction, "whole warp");
    assert_fails(run(1, 32, "@first trap;"), LaunchFailed, "trapped");
}
