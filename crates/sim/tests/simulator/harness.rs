use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::ptr::null;

use warpcell_sim::Status;
use warpcell_sim::driver::*;

pub type Outcome<T> = Result<T, (Status, String)>;

/// The words in the buffer that a kernel gets.
pub const WORDS: usize = 256;

pub fn checked(status: Status) -> Outcome<()> {
    match status {
        Status::Success => Ok(()),
        _ => {
            Err((status, unsafe { CStr::from_ptr(warpcell_sim_last_fault()) }.to_string_lossy().into_owned()))
        }
    }
}

pub fn output<T>(call: impl FnOnce(Out<T>) -> Status) -> Outcome<T> {
    let mut value = MaybeUninit::uninit();
    checked(call(Some(&mut value))).map(|()| unsafe { value.assume_init() })
}

pub fn enter(device: u32) {
    checked(unsafe { warpcell_sim_configure(90, 0, 2, 1) }).unwrap();
    checked(unsafe { cuInit(0) }).unwrap();
    let context = output(|context| unsafe { cuDevicePrimaryCtxRetain(context, device) }).unwrap();
    checked(unsafe { cuCtxSetCurrent(context) }).unwrap();
}

pub fn allocate(bytes: usize) -> u64 {
    output(|address| unsafe { cuMemAlloc_v2(address, bytes) }).unwrap()
}

pub fn download(address: u64) -> [u32; WORDS] {
    let mut words = [0; WORDS];
    checked(unsafe { cuMemcpyDtoH_v2(words.as_mut_ptr().cast(), address, 4 * WORDS) }).unwrap();
    words
}

/// The line of a kernel on which its body starts.
pub const BODY_LINE: usize = 8;

/// In `body`, `t` is the thread, `own` its 16 bytes of `tile`, and `word` its word of `buffer`, to which `r`
/// is stored at the end.
pub fn source(target: &str, body: &str) -> String {
    format!(
        ".version 8.4
        .target {target}
        .visible .entry test(.param .u64 pointer) .maxntid 256, 1, 1 {{
        .reg .b32 t, r, own, a<8>; .reg .b64 buffer, word, x; .reg .pred first, p;
        .shared .align 1024 .b8 tile[4096]; .shared .b64 signal;
        mov.u32 t, %tid.x; mov.u32 r, 0; setp.eq.u32 first, t, 0; mad.lo.u32 own, t, 16, tile;
        ld.param.u64 buffer, [pointer]; mad.wide.u32 word, t, 4, buffer;
        {body}
        st.global.u32 [word], r;
        }}"
    )
}

pub fn load(text: &str) -> Outcome<Handle> {
    let text = CString::new(text).unwrap();
    let module = output(|module| unsafe { cuModuleLoadData(module, text.as_ptr()) })?;
    output(|function| unsafe { cuModuleGetFunction(function, module, c"test".as_ptr()) })
}

pub fn kernel(body: &str) -> Handle {
    load(&source("sm_90a", body)).unwrap()
}

pub fn launch(
    function: Handle,
    [blocks, threads, shared]: [u32; 3],
    stream: Handle,
    buffer: u64,
) -> Outcome<()> {
    let arguments = [(&raw const buffer).cast()];
    checked(unsafe {
        cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared, stream, arguments.as_ptr(), null())
    })
}

pub fn run(blocks: u32, threads: u32, body: &str) -> Outcome<[u32; WORDS]> {
    enter(0);
    let buffer = allocate(4 * WORDS);
    checked(unsafe { cuMemsetD8_v2(buffer, 0, 4 * WORDS as u64) })?;
    launch(kernel(body), [blocks, threads, 0], 0, buffer).map(|()| download(buffer))
}

#[track_caller]
pub fn assert_fails<T>(outcome: Outcome<T>, status: Status, words: &str) {
    let Err((found, report)) = outcome else { panic!("no failure, where {words:?} was expected") };
    assert!(found == status && report.contains(words), "{found:?}: {report}");
}
