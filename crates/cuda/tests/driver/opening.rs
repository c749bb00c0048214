//! Finding the driver, and choosing a pack.

use std::process::Command;
use std::{env, fs};

use warpcell_cuda::{Runtime, set_cell};
use warpcell_pack::Kind;

use crate::{INTERFACE, Machine, assert_refused};

const STUB: &str = "VERSION_STATUS=34";

#[test]
fn a_stub_ahead_in_the_search_path_is_passed_over() {
    // The loader reads its path once, so the test runs again in a process that has ours.
    if let Some(expected) = env::var_os("EXPECTED_DRIVER") {
        let runtime = Runtime::system().unwrap();
        assert_eq!(runtime.driver_path(), expected);
        assert_eq!(runtime.gpu(0).unwrap().pack().unwrap().name(), "cuda124-sm90");
        return assert_refused(set_cell("elsewhere"), &["cell", "in use"]);
    }
    let (stubs, real) = (Machine::new(&[STUB]), Machine::working());
    fs::copy(stubs.driver(), stubs.folder().join("libcuda.so")).unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .arg("a_stub_ahead_in_the_search_path")
        .env("LD_LIBRARY_PATH", env::join_paths([stubs.folder(), real.folder()]).unwrap())
        .env("WARPCELL_CELL", real.folder())
        .env("EXPECTED_DRIVER", real.driver())
        .env_remove("WARPCELL_DRIVER")
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}

#[test]
fn what_is_no_working_driver_is_named_with_the_reason() {
    let open = |machine: Machine| Runtime::open(&machine.driver(), machine.folder());
    assert_refused(open(Machine::new(&[STUB])), &["libcuda.so.1: a link-time stub"]);
    assert_refused(open(Machine::new(&["cuInit=renamed"])), &["libcuda.so.1 has no cuInit"]);
    assert_refused(open(Machine::new(&["INIT_STATUS=100"])), &["CUDA 12.4", "sees no GPU"]);
    assert_refused(open(Machine::new(&["INIT_STATUS=31337"])), &["cuInit failed with status 31337"]);
    assert_refused(Runtime::open("/no/driver".as_ref(), "".as_ref()), &["/no/driver: ", "No such file"]);
}

#[test]
fn the_nearest_compatible_pack_is_chosen() {
    for (sm, expected) in [(80, 80), (87, 86), (89, 86), (90, 90), (121, 120)] {
        let targets = ["sm_80", "sm_86", "sm_90a", "sm_120"].into_iter();
        let machine = Machine::new(&[&format!("SM={sm}")]);
        let machine =
            targets.fold(machine, |machine, target| machine.with_pack((12, 8), target, Kind::Cubin));
        fs::write(machine.folder().join("._cuda128-sm80.pack"), "a file manager's note").unwrap();
        assert_eq!(machine.gpu().pack().unwrap().sm, expected);
    }
}

#[test]
fn a_gpu_with_no_code_is_told_the_cell_to_build() {
    for (defines, cuda, target, kind, reason, cell) in [
        (["SM=80", "VERSION=12040"], (12, 4), "sm_90a", Kind::Cubin, "is for sm_90a", "cuda124-sm80"),
        (["SM=86", "VERSION=12040"], (12, 4), "sm_89", Kind::Cubin, "is for sm_89", "cuda124-sm86"),
        (["SM=121", "VERSION=13000"], (12, 8), "sm_120a", Kind::Cubin, "is for sm_120a", "cuda128-sm120"),
        (["SM=90", "VERSION=11080"], (12, 4), "sm_90a", Kind::Cubin, "newer driver", "cuda118-sm90"),
        (["SM=90", "VERSION=12040"], (12, 4), "sm_90a", Kind::Ptx, "is PTX", "cuda124-sm90"),
        (["SM=52", "VERSION=12040"], (12, 4), "sm_60", Kind::Cubin, "is for sm_60", "No cell supports"),
    ] {
        let machine = Machine::new(&defines).with_pack(cuda, target, kind);
        assert_refused(
            machine.gpu().kernel("report", INTERFACE),
            &["Mock GPU", "driver for CUDA 1", reason, cell],
        );
    }
    let old = Machine::new(&["SM=75", "VERSION=11040"]);
    assert_refused(old.runtime().gpu(0), &["Mock GPU", "CUDA 11.4", "too old", "cuda118-sm75"]);
}

#[test]
fn a_wrong_ordinal_interface_or_pack_is_refused() {
    let machine = Machine::working();
    assert_refused(machine.runtime().gpu(2), &["device", "cuda:2"]);
    assert_refused(machine.gpu().kernel("report", INTERFACE + 1), &["report", "another interface"]);
    assert!(machine.gpu().kernel("absent", INTERFACE).unwrap().is_none());
    fs::write(machine.folder().join("cuda124-sm90.pack"), "WARPPACK").unwrap();
    assert_refused(machine.gpu().pack(), &["cuda124-sm90.pack", "truncated"]);
}
