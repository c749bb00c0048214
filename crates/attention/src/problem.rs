//! Validated calls, as both back ends see them. `kernels/interface.h` declares the same structs for the device.
//!
//! Addresses are integers, with 0 for absent; strides count bytes. Validation has proved every shape, but not
//! the contents of lengths, tables, slots and scales: those a back end checks as it reads them.

use warpcell_core::DType;

/// How elements are stored.
#[repr(u32)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Format {
    #[default]
    F32,
    F16,
    Bf16,
    Fp8,
    Int8,
    Int4,
}

impl Format {
    pub fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F32 => Some(Self::F32),
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::Bf16),
            DType::F8E4M3 => Some(Self::Fp8),
            DType::I8 => Some(Self::Int8),
            DType::U8 => Some(Self::Int4),
            DType::I32 | DType::I64 => None,
        }
    }

    pub const fn bits(self) -> u32 {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::Fp8 | Self::Int8 => 8,
            Self::Int4 => 4,
        }
    }

    pub const fn is_integer(self) -> bool {
        matches!(self, Self::Int8 | Self::Int4)
    }
}

/// Contiguous rows, one for each page or request (`outer`), token and head.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Plane {
    pub base: u64,
    pub outer: u64,
    pub token: u64,
    pub head: u64,
}

/// A two-axis array with contiguous rows.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Table {
    pub base: u64,
    pub row: u64,
}

/// The keys or the values of a cache.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Side {
    /// With page pointers, `base` is unused.
    pub data: Plane,
    /// Integers: `(zero, scale)` pairs; with page pointers `base` is a wrapping offset from the page's address.
    /// fp8: absent, or a scale for each head.
    pub scales: Plane,
    /// u64 page addresses, `[pages / pages_per_request, pages_per_request]`.
    pub pointers: Table,
    /// fp8's scale when `scales` is absent; otherwise 1.
    pub scale: f32,
    /// Elements in a row, not bytes.
    pub dim: u32,
}

/// A packed cache is one page, and a dense cache has one page for each request.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Cache {
    /// Keys, then values.
    pub sides: [Side; 2],
    pub format: Format,
    pub kv_heads: u32,
    pub pages: u32,
    /// At least 1.
    pub page_size: u32,
    /// The width of the pointer tables, else 1.
    pub pages_per_request: u32,
    /// 1 when the values are the keys' first columns.
    pub v_in_k: u32,
}

#[repr(u32)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Layout {
    /// Page numbers come from `page_table`.
    #[default]
    Paged,
    /// Request `b` has the pages from `b * pages_per_request` on.
    Dense,
    /// `lengths` is cumulative, and indexes the one page.
    Packed,
}

#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Requests {
    pub page_table: Table,
    /// i32 `[batch]`, or `[batch + 1]` when packed.
    pub lengths: u64,
    /// i32 `[batch + 1]`, or absent. With it, token `i` of request `b` is token `cu_q_lens[b] + i` of the query
    /// planes, whose `outer` is 0.
    pub cu_q_lens: u64,
    pub layout: Layout,
    pub batch: u32,
    /// The greatest valid length; when packed, the greatest valid cumulative length.
    pub capacity: u32,
    /// Query tokens in each request, or in all of them with `cu_q_lens`.
    pub q_tokens: u32,
    /// A length is valid only if it is 0 (except request 0's) or at least this plus its query tokens. 0 is no rule.
    pub shared_prefix: u32,
    /// With RoPE, the rows of its table, which bound lengths too; else `u32::MAX`.
    pub positions: u32,
}

#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Rotation {
    pub cos_sin: Table,
    /// 0 for no rotation.
    pub pairs: u32,
    pub offset: u32,
    pub interleaved: u32,
    pub unused: u32,
}

#[repr(u32)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Bias {
    #[default]
    None,
    StandardAlibi,
    Slopes,
}

#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Scoring {
    /// f32 `[heads]`, for [`Bias::Slopes`].
    pub slopes: u64,
    /// f32 `[heads]`, or absent.
    pub sinks: u64,
    pub scale: f32,
    /// 0 for none.
    pub soft_cap: f32,
    /// [`crate::MAX_LENGTH`] for none.
    pub window: u32,
    pub bias: Bias,
}

/// Query token `i` of `n` is at position `length - n + i`. One at a negative position sees no keys, is not
/// rotated and stores nothing. A query that sees no keys gives zeros, and the log-sum-exp of its sink or -inf.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Attention {
    pub cache: Cache,
    pub requests: Requests,
    pub scoring: Scoring,
    pub rotation: Rotation,
    pub q: Plane,
    pub out: Plane,
    pub lse: Plane,
    /// Keys and values to store first; either may be absent.
    pub new_kv: [Plane; 2],
    /// Of q, `out` and `new_kv`.
    pub format: Format,
    pub heads: u32,
}

/// The caller's wishes for how the work is divided.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Splitting {
    pub batch_invariant: bool,
    pub forced: Option<u32>,
}

#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Append {
    pub cache: Cache,
    /// `outer` is 0, and the values may be absent.
    pub new_kv: [Plane; 2],
    /// `[tokens]`, each `page * page_size + token`. Negative slots are skipped.
    pub slots: u64,
    /// 4 or 8.
    pub slot_bytes: u32,
    pub tokens: u32,
    pub format: Format,
    pub unused: u32,
}

#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Merge {
    /// `outer` steps over rows, and `token` over parts.
    pub values: Plane,
    pub lses: Plane,
    /// `outer` steps over rows.
    pub out: Plane,
    pub lse: Plane,
    pub rows: u32,
    pub parts: u32,
    pub heads: u32,
    pub dim: u32,
    pub format: Format,
    pub unused: u32,
}
