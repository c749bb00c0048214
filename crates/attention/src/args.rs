//! What callers pass. Any strides are honoured, but a tensor's last axis must be contiguous.

use warpcell_core::{Result, Tensor, require};

/// Keys and values of past tokens.
///
/// Their dtype says how they are stored: q's own dtype, `F8E4M3`, `I8`, or `U8` for two 4-bit codes
/// a byte (even element in the low half, so the last axis is `dim / 2`).
#[derive(Debug, Clone, Copy)]
pub struct KvCache<'a> {
    /// `[pages, page_size, kv_heads, dim]`; [`Sequences`] has the other layouts.
    pub k: Tensor<'a>,
    /// Like `k`, with a `dim` of its own. For MLA it is a view of `k`'s first columns.
    pub v: Tensor<'a>,
    /// Turns a quantised `k` back into values. Integer caches need it; fp8 defaults to 1.
    pub k_scale: Option<Scale<'a>>,
    /// The same for `v`. When `v` is a view of `k`, it defaults to `k_scale`.
    pub v_scale: Option<Scale<'a>>,
    pub(crate) page_pointers: Option<[Tensor<'a>; 2]>,
}

/// How a quantised cache's codes map to values.
#[derive(Debug, Clone, Copy)]
pub enum Scale<'a> {
    /// fp8: `value = code * scale`.
    Constant(f32),
    /// f32 on the cache's device. For fp8, one scale or `[kv_heads]`. For integers, the cache's shape with a
    /// last axis of 2 that holds `(zero, scale)`: `value = (code - zero) * scale`.
    Tensor(Tensor<'a>),
}

impl<'a> KvCache<'a> {
    /// A cache with no scales.
    pub fn new(k: Tensor<'a>, v: Tensor<'a>) -> Self {
        Self { k, v, k_scale: None, v_scale: None, page_pointers: None }
    }

    /// Reads caches and per-token scales stored as `[pages, kv_heads, page_size, _]`, with no copy.
    pub fn heads_first(mut self) -> Result<Self> {
        let swap = |name, tensor: Tensor<'a>| {
            let rank = tensor.shape().len();
            require!(rank >= 3, name, "has {rank} axes, but heads, tokens and columns need 3");
            tensor.transpose(rank - 3, rank - 2)
        };
        (self.k, self.v) = (swap("k_cache", self.k)?, swap("v_cache", self.v)?);
        for (name, scale) in [("k_scale", &mut self.k_scale), ("v_scale", &mut self.v_scale)] {
            if let Some(Scale::Tensor(tensor)) = scale
                && tensor.shape().len() >= 3
            {
                *tensor = swap(name, *tensor)?;
            }
        }
        Ok(self)
    }

    /// Takes each page's address from int64 tables of shape `[batch, pages]`, for [`Sequences::Dense`].
    ///
    /// `k` and `v` then describe any one page, as `[1, page_size, kv_heads, dim]`. Per-token scales describe
    /// that page's, and must be at the same distance from every page.
    ///
    /// # Safety
    /// Each entry that covers a visible or appended token must be null or the address of such a page, which
    /// overlaps no other argument. Null, and addresses not aligned to 16 bytes, are reported as bad pages.
    pub unsafe fn with_page_pointers(mut self, k_pages: Tensor<'a>, v_pages: Tensor<'a>) -> Self {
        self.page_pointers = Some([k_pages, v_pages]);
        self
    }
}

/// Where each request's tokens are in the cache. The tensors are int32, on the cache's device, and lengths
/// include the query tokens.
#[derive(Debug, Clone, Copy)]
pub enum Sequences<'a> {
    /// Token `t` of request `b` is in page `page_table[b, t / page_size]`.
    Paged {
        /// `[batch, pages]`. Entries that cover no visible token are never read.
        page_table: Tensor<'a>,
        /// `[batch]`.
        seq_lens: Tensor<'a>,
    },
    /// Request `b` owns row `b` of caches shaped `[batch, capacity, kv_heads, dim]`, or of their page pointers.
    Dense {
        /// `[batch]`.
        seq_lens: Tensor<'a>,
    },
    /// Requests lie end to end in caches shaped `[tokens, kv_heads, dim]`.
    Packed {
        /// `[batch + 1]`: where each request starts, then where the last one ends.
        cu_seq_lens: Tensor<'a>,
    },
}

/// Everything optional about an attention call.
///
/// A score is `q . k * scale`, then soft-capped, then biased by ALiBi. A request's queries are its last tokens,
/// and each sees the keys up to its own position.
#[derive(Debug, Clone, Copy, Default)]
pub struct AttentionOptions<'a> {
    /// Defaults to `1 / sqrt(dim)`. MLA has no default, because its `dim` is not the model's.
    pub scale: Option<f32>,
    /// How many keys a query sees, counting its own.
    pub window: Option<usize>,
    /// Scores become `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// Subtracts a head's slope times the key's distance from the query.
    pub alibi: Option<Alibi<'a>>,
    /// f32 `[heads]`: the score of one more key, whose value is zero.
    pub sinks: Option<Tensor<'a>>,
    /// f32 output, shaped as `out` without its last axis: the natural log of the sum of `exp(score)`.
    pub lse: Option<Tensor<'a>>,
    /// int32 `[batch + 1]`. With it q is `[tokens, heads, dim]`, and request `b` has the query tokens
    /// `cu_q_lens[b]..cu_q_lens[b + 1]`.
    pub cu_q_lens: Option<Tensor<'a>>,
    /// The query tokens' own keys and values, to store in the cache before attending.
    pub new_kv: Option<NewKv<'a>>,
    /// Rotates q, and the keys of `new_kv`, by their positions.
    pub rope: Option<Rope<'a>>,
    /// Promises that every request starts with this many tokens of request 0, in the same pages, so that they are
    /// read once. Each request must have that many tokens before its queries; any but the first may be empty.
    pub shared_prefix: usize,
    /// Gives a request the same bits whatever else is in the batch, at some cost in speed.
    pub batch_invariant: bool,
    /// Divides each request's keys into this many parts, where the planner would otherwise choose.
    pub splits: Option<usize>,
}

/// ALiBi's slope for each query head.
#[derive(Debug, Clone, Copy)]
pub enum Alibi<'a> {
    /// With `n` the largest power of two up to the head count: `2^(-8(h + 1) / n)` for heads below `n`, and
    /// `2^(-4(2(h - n) + 1) / n)` for the rest.
    Standard,
    /// f32 `[heads]`.
    Slopes(Tensor<'a>),
}

/// Keys and values to store, in q's dtype, with q's leading axes followed by `[kv_heads, dim]`.
#[derive(Debug, Clone, Copy)]
pub struct NewKv<'a> {
    /// The keys.
    pub k: Tensor<'a>,
    /// The values; `None` when the cache's `v` is a view of its `k`.
    pub v: Option<Tensor<'a>>,
}

/// Rotary position embedding. Results are rounded to q's dtype, as a separate operator's would be.
#[derive(Debug, Clone, Copy)]
pub struct Rope<'a> {
    /// f32 `[positions, rotated]`: each pair's cosine, then each pair's sine.
    pub cos_sin: Tensor<'a>,
    /// Pairs neighbouring columns (GPT-J), rather than the two halves of the rotated part (NeoX, Llama).
    pub interleaved: bool,
    /// The first rotated column.
    pub offset: usize,
}
