//! Attention kernels for LLM inference, on the CPU and on CUDA.
//!
//! Wrap memory in [`Tensor`] views, describe the cache with [`KvCache`] and [`Sequences`], and call
//! [`decode_attention`]. `docs/rust.md` has whole examples.

pub use warpcell_attention::*;
pub use warpcell_core::{DType, Device, Element, Error, F8E4M3, MAX_RANK, Result, Tensor, bf16, f16};
pub use warpcell_cpu as cpu;
pub use warpcell_cuda as cuda;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct ManualExamples;
