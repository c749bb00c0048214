//! Where the host's driver and this cell's packs are.

use std::env;
use std::ffi::{CStr, OsStr};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use warpcell_core::{Error, Result};

use crate::driver::Driver;

/// The driver's soname. The unversioned `libcuda.so` is for linking, and is often a stub.
const SONAME: &str = "libcuda.so.1";

/// Tried after the loader's own path, which in a Nix-built program leaves out the host's folders. Opening by
/// full path takes the driver from them without exposing the host's libc.
const FOLDERS: &[&str] = &[
    "/run/opengl-driver/lib",
    "/usr/lib/wsl/lib",
    "/usr/local/nvidia/lib64",
    "/usr/local/nvidia/lib",
    "/.singularity.d/libs",
    #[cfg(target_arch = "x86_64")]
    "/usr/lib/x86_64-linux-gnu",
    #[cfg(target_arch = "aarch64")]
    "/usr/lib/aarch64-linux-gnu",
    #[cfg(target_arch = "aarch64")]
    "/usr/lib/aarch64-linux-gnu/tegra",
    "/usr/lib64",
    "/usr/lib",
];

/// Where a cell's tree keeps its packs.
pub(crate) const PACKS_IN_CELL: &str = "share/warpcell/packs";

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The driver that `WARPCELL_DRIVER` names, else the first real one in the usual places.
pub(crate) fn system_driver() -> Result<Driver> {
    if let Some(path) = variable("WARPCELL_DRIVER") {
        return first_driver([path], "WARPCELL_DRIVER names it: correct or unset that.");
    }
    // The loader stops at a stub, so the rest of its path is walked here.
    let loader_path = variable("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = env::split_paths(&loader_path).filter(|folder| folder.is_absolute());
    let paths = folders.chain(FOLDERS.iter().map(PathBuf::from)).map(|folder| folder.join(SONAME));
    first_driver(
        [PathBuf::from(SONAME)].into_iter().chain(paths),
        "Install NVIDIA's driver, or set WARPCELL_DRIVER to its libcuda.so.1. With no GPU, use the CPU device; \
         the `cpu` cell has only that.",
    )
}

pub(crate) fn first_driver(paths: impl IntoIterator<Item = PathBuf>, advice: &str) -> Result<Driver> {
    let mut tried = String::new();
    for path in paths {
        match Driver::open(&path) {
            Ok(driver) => return Ok(driver),
            Err(reason) => tried += &format!("\n  {}: {reason}", path.display()),
        }
    }
    Err(Error::Unavailable(format!("no CUDA driver was found. Tried:{tried}\n{advice}")))
}

/// The cell that `WARPCELL_CELL` names, else the one that this code is installed in.
pub(crate) fn system_cell() -> Option<PathBuf> {
    variable("WARPCELL_CELL").or_else(|| {
        let binaries = [this_library(), env::current_exe().ok()].into_iter().flatten();
        let tree = |binary: PathBuf| Some(binary.canonicalize().ok()?.ancestors().nth(2)?.to_owned());
        binaries.filter_map(tree).find(|tree| tree.join(PACKS_IN_CELL).is_dir())
    })
}

fn this_library() -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success dladdr fills `info`, and a name in it lasts as long as this code is loaded.
    unsafe {
        let found = libc::dladdr(this_library as *const libc::c_void, info.as_mut_ptr()) != 0;
        let name = found.then(|| info.assume_init().dli_fname).filter(|name| !name.is_null())?;
        Some(Path::new(OsStr::from_bytes(CStr::from_ptr(name).to_bytes())).to_owned())
    }
}
