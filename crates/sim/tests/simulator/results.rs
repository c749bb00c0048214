//! Results with independent references. The probes compare many more with a GPU's.

use std::collections::BTreeSet;

use half::f16;

use crate::harness::*;

#[track_caller]
fn assert_each(threads: u32, body: &str, expected: impl Fn(u32) -> u32) {
    assert_eq!(
        run(1, threads, body).unwrap()[..threads as usize],
        (0..threads).map(expected).collect::<Vec<_>>()
    );
}

#[test]
fn single_instructions() {
    for (body, expected) in [
        ("mul.hi.s32 r, -2, 0x40000000;", u32::MAX),
        ("shr.s32 r, -8, 40;", u32::MAX),
        ("div.s32 r, -7, 2;", -3i32 as u32),
        ("prmt.b32 r, 0x80776655, 0x44332211, 0xb470;", 0xff11_4455),
        ("lop3.b32 r, 0xf0, 0xcc, 0xaa, 0x6a;", 0x6a),
        ("bfi.b32 r, 0xff, 0x10001, 4, 4;", 0x100f1),
        ("bfe.s32 r, 0xa0, 4, 4;", -6i32 as u32),
        ("shf.l.wrap.b32 r, 0x80000000, 1, 33;", 3),
        ("cvt.s64.s8 x, 0x80; shr.u64 x, x, 40; cvt.u32.u64 r, x;", 0xff_ffff),
        ("cvt.rni.sat.s8.f32 r, -300.0;", -128i32 as u32),
        ("cvt.rn.bf16x2.f32 r, 1.0, -2.0;", 0x3f80_c000),
        ("cvt.rn.f16x2.e4m3x2 r, 0x7e01;", 0x5f00_1800),
        ("add.rp.f32 r, 1.0, 0f00000001;", 0x3f80_0001),
        ("max.f32 r, 0f7fc00000, -1.0;", 0xbf80_0000),
        ("ex2.approx.ftz.f32 r, 0fff800000;", 0),
        // Just above a tie, by less than f32 can hold.
        ("fma.rn.f16x2 r, 0x4200, 0x6156, 0x0001;", 0x6801),
    ] {
        assert_eq!(run(1, 1, body).unwrap()[0], expected, "{body}");
    }
}

#[test]
fn ex2_is_within_two_ulp() {
    let words =
        run(1, 256, "cvt.rn.f32.u32 r, t; fma.rn.f32 r, r, 0.97, -125.0; ex2.approx.f32 r, r;").unwrap();
    for (thread, word) in words.into_iter().enumerate() {
        let exact = f64::from((thread as f32).mul_add(0.97, -125.0)).exp2() as f32;
        assert!(word.abs_diff(exact.to_bits()) <= 2, "{thread}");
    }
}

#[test]
fn lanes_that_diverge_meet_again() {
    let body =
        "mov.u32 a0, t; top: setp.eq.u32 p, a0, 0; @p bra out; add.u32 r, r, a0; sub.u32 a0, a0, 1; bra top;
        out: shfl.sync.bfly.b32 r, r, 1, 31, -1;";
    assert_each(40, body, |thread| (0..=thread ^ 1).sum());
}

#[test]
fn a_register_keeps_its_value_round_a_loop() {
    let body = "mov.u32 a0, 3; add.u32 a1, t, 1; top: add.u32 r, r, a1; mov.u32 a2, 1; sub.u32 a0, a0, a2;
        setp.ne.u32 p, a0, 0; @p bra top;";
    assert_each(32, body, |thread| 3 * (thread + 1));
}

#[test]
fn indexed_branches_and_scoped_labels() {
    let body = "and.b32 a0, t, 1; table: .branchtargets even, odd; brx.idx a0, table;
        even: { bra odd; add.u32 r, r, 100; odd: add.u32 r, r, 10; } odd: add.u32 r, r, 1;";
    assert_each(32, body, |thread| if thread % 2 == 0 { 11 } else { 1 });
}

/// Lane l holds l in the low half and 1 in the high half of every register but A's last, which is zero.
#[test]
fn mma_follows_the_fragment_layout() {
    let element = |row: u32, column: u32| if column % 2 == 1 { 1 } else { row % 8 * 4 + column % 8 / 2 };
    for result in 0..4 {
        let body = format!(
            "cvt.rn.f32.u32 a4, t; cvt.rn.f16x2.f32 a5, 1.0, a4;
            mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {{a0, a1, a2, a3}}, {{a5, a5, a5, 0}}, {{a5, a5}},
                {{a4, a4, a4, a4}}; cvt.rni.s32.f32 r, a{result};"
        );
        assert_each(32, &body, |lane| {
            let (row, column) = (lane / 4 + result / 2 * 8, lane % 4 * 2 + result % 2);
            lane + (0..if row < 8 { 16 } else { 8 })
                .map(|k| element(row, k) * element(column, k))
                .sum::<u32>()
        });
    }
}

#[test]
fn ldmatrix_transposes() {
    let body =
        "cvt.rn.f32.u32 a0, t; cvt.rn.f16x2.f32 a0, -1.0, a0; st.shared.v4.u32 [own], {a0, a0, a0, a0};
        bar.sync 0; ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {a1, r}, [own];";
    assert_each(32, body, |lane| {
        let half =
            |row: u32| u32::from(f16::from_f32(if lane / 4 % 2 == 0 { row as f32 } else { -1.0 }).to_bits());
        half(8 + lane % 4 * 2) | half(9 + lane % 4 * 2) << 16
    });
}

#[test]
fn blocks_and_warps_run_in_varied_but_repeatable_orders() {
    let ticket = "atom.global.add.u32 r, [buffer+1020], 1;";
    let by_block = format!("{ticket} mov.u32 a0, %ctaid.x; mad.wide.u32 word, a0, 4, buffer;");
    let tickets = run(100, 1, &by_block).unwrap();
    assert_eq!(tickets[..100].iter().copied().collect::<BTreeSet<_>>(), (0..100).collect());
    assert!(!tickets[..100].is_sorted());
    assert_eq!(tickets, run(100, 1, &by_block).unwrap());
    let first_warp_places: BTreeSet<_> =
        (1..20).map(|blocks| run(blocks, 128, ticket).unwrap()[0] % 128).collect();
    assert!(first_warp_places.len() > 1);
}
