//! The description of one attention call, from which its data and its reference follow.

use std::fmt;

use fastrand::Rng;
use warpcell::DType;

use crate::reference::{Rotation, cache_name};

/// Every dtype that a cache can have.
pub const CACHE_DTYPES: [DType; 6] =
    [DType::F16, DType::BF16, DType::F32, DType::F8E4M3, DType::I8, DType::U8];

/// How requests find their tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    Paged,
    Dense,
    Packed,
    Pointers,
}

impl Layout {
    pub const ALL: [Self; 4] = [Self::Paged, Self::Dense, Self::Packed, Self::Pointers];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn has_pages(self) -> bool {
        matches!(self, Self::Paged | Self::Pointers)
    }
}

/// How a tensor lies in memory. Gaps hold poison.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spacing {
    /// Contiguous, in an allocation of its own.
    Tight,
    /// A slice of something larger: q of a fused QKV buffer, or a page that holds K, V and their scales.
    Sliced,
    /// Each row is followed by a gap, which holds its scale if it has one. Rows stay aligned to 16 bytes.
    Padded,
    /// Each row is one element longer than it need be.
    OddRows,
    /// Contiguous, from one element into its allocation.
    Shifted,
}

/// The scales of an fp8 cache, for K then V.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Fp8Scales {
    Absent,
    Constant([f32; 2]),
    OnDevice([f32; 2]),
    PerHead,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct CacheSpec {
    pub dtype: DType,
    pub heads: usize,
    /// Of K, then V.
    pub dims: [usize; 2],
    pub v_in_k: bool,
    pub layout: Layout,
    /// For layouts with pages.
    pub page_size: usize,
    pub heads_first: bool,
    pub spacing: Spacing,
    pub fp8_scales: Fp8Scales,
    /// The bytes repeated wherever no token is stored.
    pub poison: [u8; 2],
    /// Pages before this one are neither used nor touched, so that a huge cache costs nothing.
    pub first_page: usize,
    /// The least distance between pages, in bytes.
    pub page_stride: usize,
}

impl CacheSpec {
    /// 1 when V has no storage of its own, else 2.
    pub fn stored_sides(&self) -> usize {
        2 - usize::from(self.v_in_k)
    }

    pub fn fp8_scale(&self, side: usize, head: usize) -> f32 {
        let side = side.min(self.stored_sides() - 1);
        match self.fp8_scales {
            Fp8Scales::Absent => 1.0,
            Fp8Scales::Constant(scales) | Fp8Scales::OnDevice(scales) => scales[side],
            Fp8Scales::PerHead => [0.013, 0.37][side] * (1.0 + 0.6 * (head % 7) as f32),
        }
    }
}

/// Each request's query tokens.
#[derive(Debug, Clone)]
pub(crate) enum Queries {
    One,
    Each(usize),
    Ragged(Vec<usize>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Bias {
    None,
    StandardAlibi,
    Slopes,
}

/// Fills one head of the token at a position.
pub(crate) type Draw = fn(&mut Rng, usize, &mut [f32]);

pub(crate) const ZERO: Draw = |_, _, row| row.fill(0.0);
pub(crate) const ONE: Draw = |_, _, row| row.fill(1.0);

/// Fills a head with signed, bell-shaped values of deviation near 1. Rows differ in width and centre, and so in
/// their quantisers' scales and zeros.
pub fn draw_random(rng: &mut Rng, _position: usize, row: &mut [f32]) {
    let (width, centre) = (1.5 + 2.0 * rng.f32(), 0.5 * (rng.f32() - 0.5));
    for value in row {
        let bits = rng.u64(..);
        *value = centre + width * ((bits as i32) as f32 + ((bits >> 32) as i32) as f32) / 2f32.powi(32);
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Spec {
    /// Of q, the output and new tokens.
    pub dtype: DType,
    pub heads: usize,
    pub cache: CacheSpec,
    pub lengths: Vec<usize>,
    pub queries: Queries,
    /// Of q, the outputs and new tokens.
    pub spacing: Spacing,
    pub scale: Option<f32>,
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
    pub bias: Bias,
    pub sinks: Option<fn(&mut Rng) -> f32>,
    pub lse: bool,
    /// The call stores the query tokens' keys and values.
    pub fused: bool,
    pub rope: Option<Rotation>,
    pub shared_prefix: usize,
    pub batch_invariant: bool,
    pub splits: Option<usize>,
    /// Entries of the page table that must not be followed; `None` is the number of a page of poison.
    pub table_padding: Option<i32>,
    pub draw_q: Draw,
    /// For K, then V.
    pub draw_kv: [Draw; 2],
}

impl Spec {
    /// Four query heads on two KV heads of size 128, in pages of 16. A quantised cache gets bf16 queries.
    pub fn new(cache: DType, lengths: &[usize]) -> Self {
        Self {
            dtype: if cache.size() == 1 { DType::BF16 } else { cache },
            heads: 4,
            cache: CacheSpec {
                dtype: cache,
                heads: 2,
                dims: [128; 2],
                v_in_k: false,
                layout: Layout::Paged,
                page_size: 16,
                heads_first: false,
                spacing: Spacing::Tight,
                fp8_scales: Fp8Scales::Constant([0.031, 0.27]),
                poison: [0xff; 2],
                first_page: 0,
                page_stride: 0,
            },
            lengths: lengths.to_vec(),
            queries: Queries::One,
            spacing: Spacing::Tight,
            scale: None,
            window: None,
            soft_cap: None,
            bias: Bias::None,
            sinks: None,
            lse: true,
            fused: false,
            rope: None,
            shared_prefix: 0,
            batch_invariant: false,
            splits: None,
            table_padding: Some(i32::MAX),
            draw_q: draw_random,
            draw_kv: [draw_random; 2],
        }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn heads(self, heads: usize, kv_heads: usize) -> Self {
        self.with(|spec| (spec.heads, spec.cache.heads) = (heads, kv_heads))
    }

    pub fn dim(self, dim: usize) -> Self {
        self.with(|spec| spec.cache.dims = [dim; 2])
    }

    pub fn page_size(self, tokens: usize) -> Self {
        self.with(|spec| spec.cache.page_size = tokens)
    }

    pub fn layout(self, layout: Layout) -> Self {
        self.with(|spec| spec.cache.layout = layout)
    }

    pub fn tokens(self, each: usize) -> Self {
        self.with(|spec| spec.queries = Queries::Each(each))
    }

    pub fn splits(self, splits: usize) -> Self {
        self.with(|spec| spec.splits = Some(splits))
    }

    /// Stores the query tokens, rotating the last half of each head.
    pub fn fused_step(self) -> Self {
        let dim = self.cache.dims[0];
        let columns = (dim / 2).min(64);
        let rope = Rotation { columns, offset: dim - columns, interleaved: self.cache.v_in_k };
        self.with(|spec| (spec.fused, spec.rope) = (true, Some(rope)))
    }

    /// Multi-head latent attention, as DeepSeek's models have it.
    pub fn mla(self, heads: usize) -> Self {
        self.heads(heads, 1).page_size(64).with(|spec| {
            (spec.cache.dims, spec.cache.v_in_k, spec.scale) =
                ([576, 512], true, Some(192f32.sqrt().recip()));
        })
    }

    /// Makes q zero, so that an output is the mean of the visible values.
    pub fn mean_of(self, values: Draw) -> Self {
        self.with(|spec| (spec.draw_q, spec.draw_kv[1]) = (ZERO, values))
    }

    pub fn query_tokens(&self, request: usize) -> usize {
        match &self.queries {
            Queries::One => 1,
            Queries::Each(tokens) => *tokens,
            Queries::Ragged(counts) => counts[request],
        }
    }

    /// The axes of q before its heads.
    pub fn query_axes(&self) -> Vec<usize> {
        match &self.queries {
            Queries::One => vec![self.lengths.len()],
            Queries::Each(tokens) => vec![self.lengths.len(), *tokens],
            Queries::Ragged(counts) => vec![counts.iter().sum()],
        }
    }
}

/// Enough of a call to tell which paths it takes.
impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 12;
        let Self { dtype, heads, cache, lengths, queries, spacing, .. } = self;
        let more = if lengths.len() > SHOWN { " and more" } else { "" };
        write!(
            f,
            "lengths {:?}{more}, queries {queries:?}, {heads} {dtype} heads ({spacing:?})",
            &lengths[..lengths.len().min(SHOWN)]
        )?;
        let CacheSpec { dtype, heads, dims, layout, page_size, spacing, .. } = cache;
        write!(f, " on {heads} {} of {dims:?} ({layout:?} by {page_size}, {spacing:?})", cache_name(*dtype))?;
        let features = [
            cache.heads_first.then(|| "heads first".into()),
            (*dtype == DType::F8E4M3).then(|| format!("scales {:?}", cache.fp8_scales)),
            self.window.map(|window| format!("window {window}")),
            self.soft_cap.map(|cap| format!("soft cap {cap}")),
            (self.bias != Bias::None).then(|| format!("{:?}", self.bias)),
            self.sinks.map(|_| "sinks".into()),
            self.fused.then(|| "new_kv".into()),
            self.rope.map(|rope| format!("{rope:?}")),
            (self.shared_prefix > 0).then(|| format!("shared prefix {}", self.shared_prefix)),
            self.batch_invariant.then(|| "batch-invariant".into()),
            self.splits.map(|splits| format!("{splits} splits")),
        ];
        features.iter().flatten().try_for_each(|feature| write!(f, ", {feature}"))
    }
}
