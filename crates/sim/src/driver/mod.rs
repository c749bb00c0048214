//! The driver API's entry points, under their own names, and the simulator's two.
//!
//! Work runs on the calling thread before the call returns, so streams and events never wait. A fault is
//! the status of the call that met it, and leaves the context usable.
//!
//! # Safety
//! Each function has the contract of the driver's function of that name: its pointers are null or valid.

mod context;
mod graph;
mod memory;
mod module;
mod state;
mod stream;

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use self::context::*;
pub use self::graph::*;
pub use self::memory::*;
pub use self::module::*;
pub use self::stream::*;
use crate::fault::{Result, Status, ensure, fault};

/// Any of the driver's opaque pointers.
pub type Handle = usize;

thread_local! {
    static LAST_FAULT: RefCell<Option<CString>> = const { RefCell::new(None) };
}

fn report(call: impl FnOnce() -> Result<()>) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|_| Err(fault!(Unknown, "the simulator panicked")));
    let Err(fault) = outcome else { return Status::Success };
    // Fails only while the thread is ending, when nobody can ask for the report.
    _ = LAST_FAULT.try_with(|last| last.replace(CString::new(fault.message.as_str()).ok()));
    fault.status
}

/// The report of the calling thread's last failed call, or null. It is valid until that thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn warpcell_sim_last_fault() -> *const c_char {
    let pointer = LAST_FAULT.try_with(|last| last.borrow().as_ref().map(|text| text.as_ptr()));
    pointer.ok().flatten().unwrap_or(std::ptr::null())
}

/// Where a call puts a result.
pub type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;

fn put<T>(out: Out<T>, value: T) -> Result<()> {
    out.ok_or_else(|| fault!(InvalidValue, "a result pointer is null"))?.write(value);
    Ok(())
}

fn non_null<T>(pointer: *const T) -> Result<()> {
    ensure!(!pointer.is_null(), InvalidValue, "a pointer argument is null");
    Ok(())
}

macro_rules! entry_points {
    ($($(#[doc = $doc:literal])* fn $name:ident($($argument:ident: $ty:ty),* $(,)?) $body:block)*) => {$(
        #[doc = concat!("`", stringify!($name), "`.")]
        $(#[doc = $doc])*
        ///
        /// # Safety
        /// See [the module](crate::driver).
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $ty),*) -> $crate::Status {
            $crate::driver::report(|| $body)
        }
    )*};
}

use entry_points;
