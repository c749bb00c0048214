//! The matrix, and downloads of what it pins.

mod common;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use common::{assert_refused, success, xtask};
use serde_json::Value;

#[test]
fn impossible_cells_are_refused_with_the_reason_and_the_nearest() {
    for (name, reason, nearest) in [
        ("cuda124-sm120", "CUDA 12.4 has no SM 120", "cuda124-sm90, cuda128-sm120"),
        ("cuda130-sm70", "CUDA 13.0 has no SM 70", "cuda130-sm75, cuda129-sm70"),
        ("cuda102-sm75", "NVIDIA has no wheels for CUDA 10.2", "-sm75"),
        ("cuda127-sm90", "CUDA 12.7 is not in the matrix", "cuda126-sm90"),
        (
            "cuda124-nccl2289-sm90",
            "NCCL 2.28.9 is pinned for another CUDA major",
            "cuda124-sm90, cuda130-sm90",
        ),
        ("cuda124-nccl2114-sm90", "NVIDIA has no wheels for NCCL 2.11.4", "cuda124-sm90"),
        ("cuda128-sm121-debug", "SM 121 runs the pack of SM 120", "cuda128-sm120-debug"),
        ("aarch64-cuda121-sm90", "no wheel of NVRTC 12.1.105 is pinned for aarch64", "cuda124-sm90"),
        ("CUDA12.4-sm_90", "a name has the form", "cells: cuda124-sm90"),
        ("cuda124-sm99999999999", "a name has the form", "cuda124"),
        ("", "a name has the form", "cpu"),
    ] {
        assert_refused(&mut xtask(&["build", name]), &[reason, nearest]);
    }
    assert_refused(&mut xtask(&["matrix", "cpu", "rocm*"]), &["no cell matches rocm*"]);
}

#[test]
fn each_toolkit_has_single_sm_cells_the_set_and_all_for_two_nccls() {
    let cells: Vec<Value> = serde_json::from_str(&success(&mut xtask(&["cells", "--json"]))).unwrap();
    let cell = |name: &str| {
        let found = cells.iter().find(|cell| cell["name"] == name && cell["buildSystem"] == "x86_64-linux");
        found.unwrap_or_else(|| panic!("{name} is missing"))
    };
    for (cuda, nccl) in [(118, "2.15.5"), (121, "2.18.1"), (122, "2.21.5"), (124, "2.23.4")] {
        for sms in ["sm60", "sm90", "sm80-sm86-sm90", "all", "all-debug"] {
            assert_eq!(cell(&format!("cuda{cuda}-{sms}"))["nccl"], nccl);
        }
    }
    assert_eq!(cell("cuda124-nccl2215-sm90")["nccl"], "2.21.5");
    assert_eq!(cell("cuda130-all")["sms"], serde_json::json!([75, 80, 86, 89, 90, 100, 120]));
    assert_eq!(cell("aarch64-cpu-debug")["system"], "aarch64-linux");
}

#[test]
fn the_support_table_in_the_docs_is_current() {
    let table = success(&mut xtask(&["cells", "--table"]));
    let page = fs::read_to_string("../../docs/cells.md").unwrap().replace("\r\n", "\n");
    assert!(page.contains(&format!("\n\n{table}\n")), "put `cargo xtask cells --table` into docs/cells.md");
}

/// A command whose `python3` is this shell script, and whose cache is in `folder`.
fn with_python(folder: &Path, script: &str, arguments: &[&str]) -> Command {
    let python = folder.join("python3");
    fs::write(&python, format!("#!/bin/sh\n{script}\n")).unwrap();
    fs::set_permissions(&python, Permissions::from_mode(0o755)).unwrap();
    let mut command = xtask(arguments);
    command.env("PATH", folder).env("WARPCELL_CACHE", folder.join("cache"));
    command
}

#[test]
fn a_wheel_with_the_wrong_hash_is_refused_and_not_kept() {
    let folder = tempfile::tempdir().unwrap();
    let wheel =
        format!("nvidia_cuda_nvrtc_cu12-12.4.127-py3-none-manylinux2014_{}.whl", std::env::consts::ARCH);
    let pip = format!(r#"while [ "$1" != --dest ]; do shift; done; echo altered > "$2/{wheel}""#);
    let mut fetch = with_python(folder.path(), &pip, &["fetch", "cuda124-sm90", "nvrtc"]);
    assert_refused(&mut fetch, &[&wheel, "has the SHA-256", "is pinned"]);
    let wheels = folder.path().join("cache/wheels");
    assert!(!wheels.exists());
    assert_eq!(fs::read_dir(folder.path().join("cache/libraries")).unwrap().count(), 0);

    fs::create_dir(&wheels).unwrap();
    fs::write(wheels.join(&wheel), "cut short").unwrap();
    assert_refused(&mut fetch, &["remove the cached wheel", "has the SHA-256"]);
}

/// A driver of CUDA 12.7 with two GPUs, SM 87 and SM 90, whose `cuInit` returns `STATUS`.
const DRIVER: &str = "
int cuInit(unsigned flags) { return STATUS; }
int cuDriverGetVersion(int* version) { *version = 12070; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal ? 90 : 87; return 0; }
int cuDeviceGetAttribute(int* value, int which, int sm) { *value = which == 75 ? sm / 10 : sm % 10; return 0; }
";

#[test]
fn auto_follows_the_driver() {
    let folder = tempfile::tempdir().unwrap();
    let (source, driver) = (folder.path().join("driver.c"), folder.path().join("driver.so"));
    fs::write(&source, DRIVER).unwrap();
    // A destination that cannot be made stops the build once the cell is chosen.
    let mut build = xtask(&["build", "auto", "--out"]);
    build.arg(source.join("cell")).env("WARPCELL_DRIVER", &driver);
    assert_refused(&mut build, &["cannot load WARPCELL_DRIVER"]);
    for (status, outcome) in
        [(0, "Chose cuda126-sm86-sm90:"), (100, "Chose cpu:"), (803, "cuInit returned 803")]
    {
        let mut compile = Command::new("cc");
        success(
            compile.args(["-shared", "-fPIC", &format!("-DSTATUS={status}"), "-o"]).args([&driver, &source]),
        );
        assert_refused(&mut build, &[outcome]);
    }
}
