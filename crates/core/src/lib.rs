//! Data types, tensor views and errors. Nothing here touches a device.

mod dtype;
mod error;
mod fp8;
mod overlap;
mod tensor;

pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use fp8::F8E4M3;
pub use half::{bf16, f16};
pub use tensor::{Device, MAX_RANK, Tensor};
