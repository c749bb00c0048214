//! Compiling packs, with the default cell's real NVRTC.

mod common;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::{assert_refused, success, xtask};
use tempfile::TempDir;
use warpcell_pack::{Pack, interface_hash};

const INTERFACE: &str = "struct Arguments { float* values; };\n";
const SOURCE: &str = r#"#include "interface.h"
#include "shared.cuh"
extern "C" __global__ void KERNEL_NAME(Arguments arguments) { arguments.values[threadIdx.x] *= FACTOR + BIAS; }
"#;
const LIST: &str = r#"
[[family]]
source = "scale.cu"
tuned = true
kernels = { twice = { FACTOR = 2 } }
[[family]]
source = "scale.cu"
only = "90a"
kernels = { hopper = { FACTOR = 3 } }
[[family]]
source = "scale.cu"
min_sm = 86
probe = true
kernels = { probe = { FACTOR = -4 } }
"#;

/// Kernel sources, with an empty cache of their own.
struct Project(TempDir);

impl Project {
    fn new() -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        project.write("ops/kernels/kernels.toml", LIST);
        project.write("ops/kernels/interface.h", INTERFACE);
        project.write("ops/kernels/scale.cu", SOURCE);
        project.write("cuda/kernels/shared.cuh", "#define BIAS 1\n");
        let nvrtc = PathBuf::from(success(&mut xtask(&["fetch", "cuda124-sm90", "nvrtc"])).trim_end());
        let libraries = project.path("cache/libraries");
        fs::create_dir_all(&libraries).unwrap();
        std::os::unix::fs::symlink(&nvrtc, libraries.join(nvrtc.file_name().unwrap())).unwrap();
        project
    }

    fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(relative)
    }

    fn write(&self, relative: &str, text: &str) {
        let path = self.path("crates").join(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn pack(&self, cell: &str) -> Command {
        let mut command = xtask(&["pack", cell]);
        command.arg("--kernels-root").arg(self.0.path()).arg("--out").arg(self.path("out"));
        command.env("WARPCELL_CACHE", self.path("cache"));
        command
    }

    fn read(&self, folder: &str, sm: u32) -> Pack {
        Pack::read(&self.path(format!("out/share/warpcell/{folder}/cuda124-sm{sm}.pack"))).unwrap()
    }

    fn compiles(&self) -> usize {
        fs::read_dir(self.path("cache/kernels")).unwrap().count()
    }
}

#[test]
fn kernels_go_to_the_packs_that_their_list_names() {
    let project = Project::new();
    let older = "[[family]]\nsource = 'scale.cu'\nexcept = '90a'\nkernels.older.FACTOR = 5";
    project.write("ops/kernels/kernels.toml", &format!("{LIST}{older}"));
    success(&mut project.pack("cuda124-sm90-sm80"));
    let names = |folder, sm| Vec::from_iter(project.read(folder, sm).kernels.into_iter().map(|it| it.name));
    assert_eq!(names("packs", 90), ["twice", "hopper"]);
    assert_eq!(names("check/ptx", 80), ["twice", "older"]);
    assert_eq!(names("check/probes", 90), ["probe"]);
    assert!(names("check/probes/ptx", 80).is_empty());
    let ptx = project.read("check/ptx", 90);
    assert_eq!(ptx.kernels[0].interface, interface_hash(INTERFACE.as_bytes()));
    assert!(String::from_utf8_lossy(&ptx.kernels[0].code).contains(".target sm_90a"));
}

#[test]
fn a_pack_is_the_same_from_another_folder_saved_on_windows() {
    let (unix, windows) = (Project::new(), Project::new());
    for (file, text) in [("kernels.toml", LIST), ("scale.cu", SOURCE)] {
        windows.write(&format!("ops/kernels/{file}"), &format!("\u{feff}{}", text.replace('\n', "\r\n")));
    }
    for cell in ["cuda124-sm90", "cuda124-sm90-debug"] {
        success(&mut unix.pack(cell));
        success(windows.pack(cell).arg("--jobs=1"));
        assert_eq!(unix.read("packs", 90), windows.read("packs", 90));
    }
}

#[test]
fn only_what_a_kernel_includes_recompiles_it() {
    let project = Project::new();
    success(&mut project.pack("cuda124-sm80"));
    let before = project.read("packs", 80);
    project.write("cuda/kernels/unused.cuh", "#error");
    success(&mut project.pack("cuda124-nccl2215-sm80"));
    assert_eq!(project.compiles(), 1);
    project.write("cuda/kernels/shared.cuh", "#define BIAS 2\n");
    success(&mut project.pack("cuda124-sm80"));
    assert_eq!(project.compiles(), 2);
    assert_ne!(project.read("packs", 80), before);
}

#[test]
fn faults_in_sources_are_named() {
    let project = Project::new();
    assert_refused(project.pack("cuda124-sm80").arg("--only=absent"), &["no kernel"]);
    project.write("ops/kernels/scale.cu", "\nnot C++");
    assert_refused(&mut project.pack("cuda124-sm80"), &["cannot compile twice", "scale.cu(2)"]);
    project.write("ops/kernels/scale.cu", &SOURCE.replace("extern \"C\"", ""));
    assert_refused(&mut project.pack("cuda124-sm80"), &["called KERNEL_NAME"]);
    project.write("ops/kernels/kernels.toml", &LIST.replace("hopper", "twice"));
    assert_refused(&mut project.pack("cuda124-sm90"), &["twice is listed twice"]);
    project.write("ops/kernels/kernels.toml", &LIST.replace("min_sm", "minimum"));
    assert_refused(&mut project.pack("cuda124-sm90"), &["kernels.toml", "minimum"]);
    assert_eq!(project.compiles(), 0);
    assert!(!project.path("out").exists());
}

#[test]
fn a_spill_fails_only_a_release_build() {
    let project = Project::new();
    let hungry = r#"extern "C" __global__ void __launch_bounds__(1024, 2) KERNEL_NAME(volatile float* data) {
        float held[64];
        _Pragma("unroll") for (int i = 0; i < 64; ++i) held[i] = data[i];
        _Pragma("unroll") for (int i = 0; i < 64; ++i) data[i] = held[63 - i];
    }"#;
    project.write("ops/kernels/scale.cu", hungry);
    assert_refused(&mut project.pack("cuda124-sm80"), &["twice spills"]);
    assert!(success(project.pack("cuda124-sm80-debug").arg("--stats")).contains("twice        32"));
}
