//! Shows that the check can fail: each test plants one fault in a copy of the kernel sources, compiles the kernel
//! that it spoils, puts that in a copy of the cell's pack, and requires `warpcell check --device sim` to object.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::Value;
use warpcell::cuda::Pack;
use warpcell_conformance::simulated_packs;

const SIMULATOR: &str = "share/warpcell/check/libwarpcell_sim.so";

struct Fault {
    kernel: &'static str,
    /// Under `crates/`.
    file: &'static str,
    /// Text that occurs once in the file, and what replaces it.
    edit: [&'static str; 2],
    /// Narrows the check to the cases with this in their names, to save time.
    cases: &'static str,
    /// Part of the message that should catch it.
    symptom: &'static str,
}

fn variable(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("{name} is not set: run `cargo xtask test`")).into()
}

fn copy_kernel_sources(to: &Path) {
    for package in Path::new(env!("CARGO_MANIFEST_DIR")).join("..").read_dir().unwrap() {
        let package = package.unwrap();
        let Ok(files) = package.path().join("kernels").read_dir() else { continue };
        let folder = to.join("crates").join(package.file_name()).join("kernels");
        fs::create_dir_all(&folder).unwrap();
        for file in files.map(Result::unwrap) {
            fs::write(folder.join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
        }
    }
}

/// Makes a cell in `scratch` that differs from the built one by the fault alone.
fn plant(fault: &Fault, scratch: &Path) -> PathBuf {
    let (cell, spoilt, [before, after]) = (variable("WARPCELL_CELL"), scratch.join("cell"), fault.edit);
    copy_kernel_sources(scratch);
    let path = scratch.join("crates").join(fault.file);
    let source = fs::read_to_string(&path).unwrap();
    assert_eq!(
        source.matches(before).count(),
        1,
        "{} must hold {before:?} once: update this fault",
        fault.file
    );
    fs::write(path, source.replace(before, after)).unwrap();

    let (sm, path) = simulated_packs(&cell).unwrap().pop_last().unwrap();
    let mut pack = Pack::read(&path).unwrap();
    let mut compile = Command::new(variable("WARPCELL_XTASK"));
    compile.args(["pack", &pack.name(), "--only", &format!("^{}$", fault.kernel)]);
    let compiled = compile.arg("--kernels-root").arg(scratch).arg("--out").arg(&spoilt).output().unwrap();
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));

    let path = &simulated_packs(&spoilt).unwrap()[&sm];
    let replacement =
        Pack::read(path).unwrap().kernel(fault.kernel).expect("the kernel was compiled").clone();
    let entry =
        pack.kernels.iter_mut().find(|entry| entry.name == fault.kernel).expect("the cell has the kernel");
    assert!(entry.code != replacement.code, "the edit did not change {}", fault.kernel);
    *entry = replacement;
    fs::write(path, pack.to_bytes()).unwrap();
    fs::copy(cell.join(SIMULATOR), spoilt.join(SIMULATOR)).unwrap();
    spoilt
}

/// The exit status, and the failures' messages.
fn check(cell: &Path, options: &[&str]) -> (Option<i32>, Vec<String>) {
    let mut check = Command::new(env!("CARGO_BIN_EXE_warpcell"));
    let output = check
        .args(["check", "--device", "sim", "--json", "--cell"])
        .arg(cell)
        .args(options)
        .output()
        .unwrap();
    let report: Value = serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)));
    let failed =
        report["runs"][0]["cases"].as_array().unwrap().iter().filter(|case| case["verdict"] == "failed");
    (output.status.code(), failed.map(|case| case["reason"].as_str().unwrap().into()).collect())
}

fn is_caught(fault: &Fault) {
    assert_eq!(
        check(&variable("WARPCELL_CELL"), &["--case", fault.cases]),
        (Some(0), Vec::new()),
        "without the fault"
    );
    let scratch = tempfile::tempdir().unwrap();
    let (status, failures) = check(&plant(fault, scratch.path()), &["--case", fault.cases]);
    assert_eq!(status, Some(1), "the fault was missed");
    assert!(
        failures.iter().any(|reason| reason.contains(fault.symptom)),
        "no {:?} in {failures:#?}",
        fault.symptom
    );
}

macro_rules! faults {
    ($($name:ident: $kernel:literal, $file:literal, $before:literal => $after:literal, $cases:literal, $symptom:literal;)+) => {$(
        #[test]
        fn $name() {
            is_caught(&Fault { kernel: $kernel, file: $file, edit: [$before, $after], cases: $cases, symptom: $symptom });
        }
    )+};
}

faults! {
    window_mask_off_by_one: "decode_bf16_d128", "attention/kernels/queries.cuh",
        "distance < p.scoring.window" => "distance + 1 < p.scoring.window",
        "decode-window-counts", "out[";
    causal_mask_off_by_one: "decode_bf16_d128", "attention/kernels/queries.cuh",
        "distance = position - key" => "distance = position + 1 - key",
        "decode-queries-are-the-last", "out[";
    dropped_block_barrier: "attention_portable", "attention/kernels/portable.cu",
        "weigh_rows(shared);\n    __syncthreads();" => "weigh_rows(shared);",
        "decode/f32-d64", "PTX line";
    dropped_copy_wait: "decode_bf16_d128", "attention/kernels/tile_stream.cuh",
        "wait_for_copies<2 * kStages - 1>();" => "",
        "decode/bf16-d128", "PTX line";
    offset_in_32_bits: "decode_bf16_d128", "attention/kernels/requests.cuh",
        "outer * plane.outer" => "static_cast<u32>(outer * plane.outer)",
        "large/decode-pages-past", "out[";
    wrong_fragment_lane: "decode_bf16_d128", "attention/kernels/warp_softmax.cuh",
        "lane_index() / 4 + 8 * half" => "(lane_index() / 4 ^ 1) + 8 * half",
        "decode/bf16-d96", "out[";
    missing_rescale_in_the_loop: "decode_bf16_d128", "attention/kernels/warp_softmax.cuh",
        "sum[2 * half] *= shrink, " => "",
        "decode/one-long-part", "out[";
    missing_rescale_in_the_merge: "merge_states", "attention/kernels/state.cuh",
        "scale_sum(own);" => "",
        "merge/bf16-two-parts", "out[";
    store_past_the_end: "merge_states", "attention/kernels/state.cuh",
        "global<float>(lse) =" => "global<float>(lse + 128) = 0, global<float>(lse) =",
        "merge/f32-one-part", "memory holds";
    lse_in_the_wrong_base: "attention_portable", "attention/kernels/state.cuh",
        "* kLn2" => "* (kLn2 / kLn2)",
        "f32-lse-is-a-natural-log", "lse[";
    infinity_minus_infinity: "attention_portable", "attention/kernels/state.cuh",
        "peak == -infinity() ? 0 : peak" => "peak",
        "f32-more-queries-than-keys", "NaN";
    counter_not_reset: "attention_portable", "cuda/kernels/ptx.cuh",
        "\"r\"(parties - 1)" => "\"r\"(parties)",
        "repeats/f32-same-bits", "out";
    unchecked_page_number: "attention_portable", "attention/kernels/paging.cuh",
        "page.keys < cache.pages" => "page.keys <= cache.pages",
        "f32-page-past-the-cache", "PTX line";
    stale_lengths_trusted: "decode_bf16_d128", "attention/kernels/tensor_core.cu",
        "scheduler.is_stale(bounds_now) || " => "",
        "decode/bf16", "out[";
    stale_pages_trusted: "decode_bf16_d128", "attention/kernels/tensor_core.cu",
        " || stream.are_stale(pages, pages_now)" => "",
        "bf16", "out[";
    stale_plan_kept: "attention_portable", "attention/kernels/schedule.cuh",
        "is_stale(fetch())" => "planned_badly",
        "f32", "out[";
    dropped_wait_for_the_previous_kernel: "merge_states", "attention/kernels/merge.cu",
        "take_turn();" => "",
        "merge/bf16-two-parts", "before griddepcontrol.wait";
    quantiser_truncates: "append_kv", "cuda/kernels/formats.cuh",
        "rintf(__fdiv_rn(least, scale))" => "truncf(__fdiv_rn(least, scale))",
        "append/int8-paged", "memory holds";
}

#[test]
fn a_kernel_that_no_case_launches_fails_the_check() {
    let (cell, scratch) = (variable("WARPCELL_CELL"), tempfile::tempdir().unwrap());
    let (_, path) = simulated_packs(&cell).unwrap().pop_last().unwrap();
    let mut pack = Pack::read(&path).unwrap();
    pack.kernels.push(pack.kernels[0].clone());
    pack.kernels.last_mut().unwrap().name = "forgotten".into();
    let copy = scratch.path().join(path.strip_prefix(&cell).unwrap());
    fs::create_dir_all(copy.parent().unwrap()).unwrap();
    fs::write(copy, pack.to_bytes()).unwrap();
    fs::copy(cell.join(SIMULATOR), scratch.path().join(SIMULATOR)).unwrap();
    assert_eq!(check(scratch.path(), &[]), (Some(1), vec!["no case launched [forgotten]".into()]));
}
