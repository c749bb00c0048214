//! One NVRTC compile. Each has a process of its own, so that compiles run in parallel whatever locks
//! NVRTC takes, and none can affect another's bytes.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, ptr, thread};

use anyhow::{Context, Result, bail, ensure};
use libloading::Library;
use serde::{Deserialize, Serialize};

use crate::files;

pub const CUBIN: &str = "kernel.cubin";
pub const PTX: &str = "kernel.ptx";
pub const LOG: &str = "log";
const JOB: &str = "job.json";
/// A kernel takes seconds, but some sources send NVRTC into an endless loop.
const TIME_LIMIT: Duration = Duration::from_secs(300);

/// All that a compile depends on. The compiler is given the sources in memory and reads no file.
#[derive(Serialize, Deserialize)]
pub struct Job {
    /// The hash of the compiler's wheel.
    pub compiler: String,
    pub options: Vec<String>,
    pub source: String,
    pub sources: BTreeMap<String, String>,
}

impl Job {
    pub fn key(&self) -> Result<String> {
        Ok(files::sha256(serde_json::to_vec(self)?))
    }

    /// Compiles into `folder` with the NVRTC in `compiler`.
    pub fn run(&self, compiler: &Path, folder: &Path) -> Result<()> {
        files::write_json(&folder.join(JOB), self)?;
        // Line tables have the working folder in them.
        let status = Command::new(env::current_exe()?)
            .arg("nvrtc")
            .args([compiler, folder])
            .current_dir("/")
            .status()?;
        fs::remove_file(folder.join(JOB))?;
        ensure!(status.success(), "NVRTC did not run to its end ({status})");
        if !folder.join(CUBIN).exists() {
            bail!("{}", files::read_text(&folder.join(LOG))?.trim_end());
        }
        Ok(())
    }
}

type Program = *mut c_void;
type Strings = *const *const c_char;
type Create =
    unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Get = unsafe extern "C" fn(Program, *mut u8) -> c_int;

/// The child's side of [`Job::run`]: writes the log, and the PTX and cubin if the source compiles.
pub fn serve(compiler: &Path, folder: &Path) -> Result<()> {
    let job: Job = files::read_json(&folder.join(JOB))?;
    thread::spawn(|| {
        thread::sleep(TIME_LIMIT);
        eprintln!("error: NVRTC has run for {TIME_LIMIT:?} on one kernel, so it is taken to be in a loop");
        std::process::abort();
    });
    // NVRTC opens its builtins by bare name, which finds a copy that is already loaded.
    let builtins = load(compiler, "libnvrtc-builtins.so")?;
    let nvrtc = load(compiler, "libnvrtc.so")?;

    let (source, name) = (CString::new(&*job.sources[&job.source])?, CString::new(&*job.source)?);
    let (_names, names) = c_strings(job.sources.keys())?;
    let (_texts, texts) = c_strings(job.sources.values())?;
    let (_options, options) = c_strings(job.options.iter())?;
    let mut program = ptr::null_mut();
    // SAFETY: the signatures are nvrtc.h's, and each array holds as many live C strings as its count says.
    let compiled = unsafe {
        let create = nvrtc.get::<Create>("nvrtcCreateProgram")?;
        let count = names.len().try_into()?;
        let status =
            create(&mut program, source.as_ptr(), name.as_ptr(), count, texts.as_ptr(), names.as_ptr());
        ensure!(status == 0, "nvrtcCreateProgram returned {status}");
        nvrtc.get::<Compile>("nvrtcCompileProgram")?(program, options.len().try_into()?, options.as_ptr())
            == 0
    };
    let output = |what: &str| -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the three pairs of getters have these signatures, and the buffer has the size reported.
        unsafe {
            let status = nvrtc.get::<GetSize>(&format!("nvrtcGet{what}Size"))?(program, &mut size);
            let mut bytes = vec![0; size];
            let get = nvrtc.get::<Get>(&format!("nvrtcGet{what}"))?;
            ensure!(status == 0 && get(program, bytes.as_mut_ptr()) == 0, "NVRTC gave no {what}");
            Ok(bytes)
        }
    };
    let text = |what| output(what).map(|bytes| String::from_utf8_lossy(&bytes).replace('\0', ""));
    files::write(&folder.join(LOG), text("ProgramLog")?)?;
    if compiled {
        files::write(&folder.join(PTX), text("PTX")?)?;
        files::write(&folder.join(CUBIN), output("CUBIN")?)?;
    }
    // The process ends here, with the program still alive in them.
    std::mem::forget((nvrtc, builtins));
    Ok(())
}

fn load(folder: &Path, prefix: &str) -> Result<Library> {
    let path = files::list(folder)?.into_iter().find(|path| files::name(path).starts_with(prefix));
    let path = path.with_context(|| format!("{} has no {prefix}", folder.display()))?;
    // SAFETY: the file came out of a wheel whose hash is pinned, and NVRTC's initialisers ask nothing of us.
    unsafe { Library::new(&path) }.with_context(|| format!("cannot load {}", path.display()))
}

/// The strings, and pointers that are valid while they live.
fn c_strings<'a>(strings: impl Iterator<Item = &'a String>) -> Result<(Vec<CString>, Vec<*const c_char>)> {
    let owned = strings.map(|string| CString::new(&**string)).collect::<Result<Vec<_>, _>>()?;
    let pointers = owned.iter().map(|string| string.as_ptr()).collect();
    Ok((owned, pointers))
}
