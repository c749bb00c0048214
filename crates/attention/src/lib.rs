//! Decode attention over a KV cache, and the operators that go with it.
//!
//! Each call is validated once, into a plain description that the CPU and CUDA back ends share.

mod args;
mod cpu;
mod cuda;
mod problem;
mod validate;

pub use args::{Alibi, AttentionOptions, KvCache, NewKv, Rope, Scale, Sequences};
pub use cuda::check_faults;
use warpcell_core::{Device, Result, Tensor};
use warpcell_cuda::Stream;

/// The largest head size of queries and keys.
pub const MAX_KEY_DIM: usize = 576;
/// The largest head size of values.
pub const MAX_VALUE_DIM: usize = 512;
/// The most heads.
pub const MAX_HEADS: usize = 4096;
/// The most tokens in a request, pages in a cache, and rows in a tensor of queries.
pub const MAX_LENGTH: usize = 1 << 30;
/// The most parts that [`AttentionOptions::splits`] may ask for.
pub const MAX_SPLITS: usize = 128;

/// Where a call runs. Its tensors must all be on that device.
#[derive(Debug, Clone, Copy)]
pub enum Executor {
    /// On the CPU's threads; the call returns when it is done.
    Cpu,
    /// Queued on a stream, or captured if the stream is being captured; the call never waits for the GPU.
    Cuda(Stream),
}

impl Executor {
    /// The device that tensors must be on.
    pub fn device(&self) -> Device {
        match self {
            Self::Cpu => Device::Cpu,
            Self::Cuda(stream) => stream.gpu().device(),
        }
    }
}

/// Attends each request's query tokens to its cached keys and values.
///
/// `q` is `[batch, heads, dim]` or `[batch, tokens, heads, dim]`, and query head `h` reads KV head
/// `h / (heads / kv_heads)`. `out` has q's shape and dtype, with the values' head size.
///
/// A bad length, page number or scale is an error on the CPU. A GPU reads them later, so it makes no stray
/// access and leaves the error for [`check_faults`].
pub fn decode_attention<'a>(
    on: Executor,
    q: Tensor<'a>,
    cache: &KvCache<'a>,
    sequences: Sequences<'a>,
    options: &AttentionOptions<'a>,
    out: Tensor<'a>,
) -> Result<()> {
    let (problem, splitting) = validate::attention(on.device(), &q, cache, &sequences, options, &out)?;
    if out.is_empty() || problem.requests.batch == 0 {
        return Ok(());
    }
    // SAFETY: validation made `problem` from live views on this device, whose outputs overlap nothing.
    unsafe {
        match on {
            Executor::Cpu => cpu::attention(&problem, splitting),
            Executor::Cuda(stream) => cuda::attention(stream, &problem, splitting),
        }
    }
}

/// Stores keys and values, `[tokens, kv_heads, dim]`, in the cache, quantising them if it is quantised.
///
/// `slots` is int32 or int64 `[tokens]`, each `page * page_size + token`, with no repeats. A negative slot marks
/// padding and is skipped. One past the cache is reported as [`decode_attention`] reports a bad page.
pub fn append_kv<'a>(on: Executor, new: NewKv<'a>, cache: &KvCache<'a>, slots: Tensor<'a>) -> Result<()> {
    let problem = validate::append(on.device(), &new, cache, &slots)?;
    if problem.tokens == 0 {
        return Ok(());
    }
    // SAFETY: as in `decode_attention`.
    unsafe {
        match on {
            Executor::Cpu => cpu::append(&problem),
            Executor::Cuda(stream) => cuda::append(stream, &problem),
        }
    }
}

/// Combines attention over disjoint sets of keys into attention over all of them.
///
/// `values` is `[rows, parts, heads, dim]`, and `lses` its f32 log-sum-exps, `[rows, parts, heads]`. `out` is
/// `[rows, heads, dim]` and `lse` is `[rows, heads]`. A part whose log-sum-exp is -inf counts for nothing,
/// whatever its values hold.
pub fn merge_states<'a>(
    on: Executor,
    values: Tensor<'a>,
    lses: Tensor<'a>,
    out: Tensor<'a>,
    lse: Option<Tensor<'a>>,
) -> Result<()> {
    let problem = validate::merge(on.device(), &values, &lses, &out, lse.as_ref())?;
    if out.is_empty() {
        return Ok(());
    }
    // SAFETY: as in `decode_attention`.
    unsafe {
        match on {
            Executor::Cpu => cpu::merge(&problem),
            Executor::Cuda(stream) => cuda::merge(stream, &problem),
        }
    }
}
