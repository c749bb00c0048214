//! The runtime against a mock driver, which needs only a C compiler.

mod launching;
mod opening;
mod scratch;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use warpcell_cuda::{Gpu, Runtime};
use warpcell_pack::{Entry, Kind, Pack};

const INTERFACE: u64 = 7;
const SHARED_BYTES: u32 = 100_000;

/// A folder with a mock `libcuda.so.1`, and packs.
struct Machine(TempDir);

impl Machine {
    fn new(defines: &[&str]) -> Self {
        let machine = Self(TempDir::new().unwrap());
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o"]).arg(machine.driver());
        compiler.args(defines.iter().map(|define| format!("-D{define}")));
        assert!(compiler.arg("tests/driver/mock.c").status().unwrap().success());
        machine
    }

    /// An SM 90 machine with a pack that fits it.
    fn working() -> Self {
        Self::new(&[]).with_pack((12, 4), "sm_90a", Kind::Cubin)
    }

    fn with_pack(self, cuda: (u32, u32), target: &str, kind: Kind) -> Self {
        let defines = BTreeMap::from([("SHARED_BYTES".into(), SHARED_BYTES.into())]);
        let kernels =
            vec![Entry { name: "report".into(), defines, interface: INTERFACE, code: b"\x7fELF\0".into() }];
        let sm = target.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap();
        let pack = Pack { cuda, sm, target: target.into(), kind, kernels };
        fs::write(self.folder().join(pack.name() + ".pack"), pack.to_bytes()).unwrap();
        self
    }

    fn folder(&self) -> &Path {
        self.0.path()
    }

    fn driver(&self) -> PathBuf {
        self.folder().join("libcuda.so.1")
    }

    fn runtime(&self) -> &'static Runtime {
        Runtime::open(&self.driver(), self.folder()).unwrap()
    }

    fn gpu(&self) -> &'static Gpu {
        self.runtime().gpu(0).unwrap()
    }
}

#[track_caller]
fn assert_refused<T>(result: warpcell_core::Result<T>, parts: &[&str]) {
    let message = result.err().expect("the call should fail").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}
