//! A PTX interpreter behind the CUDA driver API.
//!
//! `ptx` turns a module's text into steps, which `isa` defines, one family of instructions a file.
//! `machine` runs them a warp at a time and watches every access. [`driver`] is the only interface.

mod chip;
pub mod driver;
mod fault;
mod isa;
mod machine;
mod memory;
mod ptx;

pub use fault::Status;
