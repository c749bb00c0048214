//! The shape of one benchmark, from flags or from a row of a cases file.

use std::str::FromStr;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use warpcell::{DType, MAX_HEADS, MAX_KEY_DIM, MAX_LENGTH};
use warpcell_conformance::CACHE_DTYPES;
use warpcell_conformance::reference::{cache_name, is_integer, is_quantised, row_bytes};

const MAX_REQUESTS: usize = 1 << 20;
/// The width of MLA's rotated part, which its keys have beyond its values.
const MLA_ROPE_DIM: usize = 64;
/// The key width of the models that use MLA, which sets their softmax scale.
const MLA_MODEL_DIM: usize = 192;

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Kind {
    /// Separate keys and values: MHA, GQA or MQA
    #[value(aliases = ["mha", "mqa"])]
    Gqa,
    /// Values are the keys without their last 64 columns
    Mla,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum HeadOrder {
    /// Pages are [tokens, heads, dim]
    Nhd,
    /// Pages are [heads, tokens, dim]
    Hnd,
}

/// Each request's length, written as groups such as `1x32768+60x301`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Lengths(pub Vec<usize>);

impl FromStr for Lengths {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut lengths = Vec::new();
        for group in text.split('+') {
            let numbers = group
                .split_once(['x', 'X', '×'])
                .map(|(count, length)| [count, length].map(|n| n.trim().parse()));
            let Some([Ok(count @ 1..), Ok(length @ 1..=MAX_LENGTH)]) = numbers else {
                return Err(format!(
                    "expected REQUESTSxLENGTH, as in 64x4096 or 1x32768+60x301, with lengths of 1 to {MAX_LENGTH}"
                ));
            };
            if count > MAX_REQUESTS - lengths.len() {
                return Err(format!("a batch can have {MAX_REQUESTS} requests"));
            }
            lengths.resize(lengths.len() + count, length);
        }
        Ok(Self(lengths))
    }
}

pub fn parse_cache_dtype(text: &str) -> Result<DType, String> {
    let named = CACHE_DTYPES.into_iter().find(|&dtype| cache_name(dtype).eq_ignore_ascii_case(text));
    named.ok_or_else(|| format!("expected one of {}", CACHE_DTYPES.map(cache_name).join(", ")))
}

#[derive(Debug, Clone, PartialEq, clap::Args)]
#[group(requires = "lengths", conflicts_with_all = ["cases", "only"])]
#[command(next_help_heading = "One shape, in place of a cases file")]
pub struct Workload {
    #[arg(skip = String::from("custom"))]
    pub name: String,
    /// Requests and their lengths, as in 64x4096 or 1x32768+60x301
    #[arg(long, required = false)]
    pub lengths: Lengths,
    /// The kind of attention
    #[arg(long, value_enum, default_value_t = Kind::Gqa)]
    pub kind: Kind,
    /// Query heads
    #[arg(long, default_value_t = 32, value_name = "N")]
    pub q_heads: usize,
    /// KV heads [default: 8, or 1 for MLA]
    #[arg(long, value_name = "N")]
    pub kv_heads: Option<usize>,
    /// The keys' head size [default: 128, or 576 for MLA]
    #[arg(long, value_name = "N")]
    pub head_dim: Option<usize>,
    /// f16, bf16, f32, fp8, int8 or int4; a quantised cache gets bf16 queries
    #[arg(long, default_value = "bf16", value_parser = parse_cache_dtype, value_name = "TYPE")]
    pub kv_dtype: DType,
    /// Tokens in a page [default: 16, or 64 for MLA]
    #[arg(long, value_name = "N")]
    pub page_size: Option<usize>,
    /// The order of a page's axes
    #[arg(long, value_enum, default_value_t = HeadOrder::Nhd)]
    pub head_order: HeadOrder,
    /// Query tokens in each request
    #[arg(long, default_value_t = 1, value_name = "N")]
    pub q_tokens: usize,
    /// Leading tokens that all requests share, in whole pages; lengths include them
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub shared_prefix: usize,
    /// How many keys a query sees
    #[arg(long, value_name = "N")]
    pub window: Option<usize>,
    /// Also rotate, quantise and store the query tokens
    #[arg(long)]
    pub fused: bool,
    /// Give each request the bits that it would have alone
    #[arg(long)]
    pub batch_invariant: bool,
}

impl Workload {
    fn by_kind(&self, given: Option<usize>, gqa: usize, mla: usize) -> usize {
        given.unwrap_or(if self.kind == Kind::Mla { mla } else { gqa })
    }

    pub fn kv_heads(&self) -> usize {
        self.by_kind(self.kv_heads, 8, 1)
    }

    pub fn page_size(&self) -> usize {
        self.by_kind(self.page_size, 16, 64)
    }

    /// Of keys, then values.
    pub fn dims(&self) -> [usize; 2] {
        let keys = self.by_kind(self.head_dim, 128, 576);
        [keys, keys.saturating_sub(self.by_kind(None, 0, MLA_ROPE_DIM))]
    }

    /// 1 if values have no storage of their own, else 2.
    pub fn stored_sides(&self) -> usize {
        self.by_kind(None, 2, 1)
    }

    pub fn rotated_columns(&self) -> usize {
        self.by_kind(None, self.dims()[0], MLA_ROPE_DIM)
    }

    pub fn scale(&self) -> f32 {
        (self.by_kind(None, self.dims()[0], MLA_MODEL_DIM) as f32).sqrt().recip()
    }

    pub fn q_dtype(&self) -> DType {
        if is_quantised(self.kv_dtype) { DType::BF16 } else { self.kv_dtype }
    }

    /// The first token that any query of a request this long sees.
    pub fn first_visible(&self, length: usize) -> usize {
        self.window.map_or(0, |window| (length + 1 - self.q_tokens).saturating_sub(window))
    }

    /// The bytes of one token in the cache.
    pub fn token_bytes(&self) -> usize {
        let pair = if is_integer(self.kv_dtype) { 2 * size_of::<f32>() } else { 0 };
        self.kv_heads() * self.stored_sides() * (row_bytes(self.kv_dtype, self.dims()[0]) + pair)
    }

    /// The bytes of the cache that a call must read. A shared prefix counts once.
    pub fn bytes(&self) -> usize {
        let firsts = self.lengths.0.iter().map(|&length| (self.first_visible(length), length));
        let own: usize = firsts.clone().map(|(first, length)| length - first.max(self.shared_prefix)).sum();
        let shared = firsts.map(|(first, _)| self.shared_prefix.saturating_sub(first)).max().unwrap_or(0);
        (own + shared).saturating_mul(self.token_bytes())
    }

    /// Two for each multiply-add of the two products, over visible keys.
    pub fn flops(&self) -> f64 {
        let window = self.window.unwrap_or(MAX_LENGTH);
        let seen =
            |&length: &usize| (length + 1 - self.q_tokens..=length).map(move |seen| seen.min(window) as f64);
        let pairs: f64 = self.lengths.0.iter().flat_map(seen).sum();
        2.0 * pairs * (self.q_heads * self.dims().iter().sum::<usize>()) as f64
    }

    /// Refuses what the set-up cannot build. The library judges the rest.
    pub fn validate(&self) -> Result<()> {
        let ([k_dim, v_dim], shortest) = (self.dims(), self.lengths.0.iter().copied().min().unwrap_or(0));
        let limits = [
            ("q_heads", self.q_heads, MAX_HEADS),
            ("kv_heads", self.kv_heads(), MAX_HEADS),
            ("head_dim", k_dim, MAX_KEY_DIM),
            ("page_size", self.page_size(), MAX_LENGTH),
            ("q_tokens", self.q_tokens, shortest),
            ("window", self.window.unwrap_or(1), MAX_LENGTH),
        ];
        for (name, value, most) in limits {
            ensure!((1..=most).contains(&value), "{name} is {value}, outside 1 to {most}");
        }
        ensure!(k_dim.is_multiple_of(8), "head_dim is {k_dim}, but must be a multiple of 8");
        ensure!(v_dim > 0, "head_dim is {k_dim}, but MLA's must be above {MLA_ROPE_DIM}");
        let (q_heads, kv_heads, prefix, page_size) =
            (self.q_heads, self.kv_heads(), self.shared_prefix, self.page_size());
        ensure!(
            q_heads.is_multiple_of(kv_heads),
            "q_heads is {q_heads}, which is no multiple of kv_heads, {kv_heads}"
        );
        ensure!(
            prefix.is_multiple_of(page_size),
            "shared_prefix is {prefix}, which is not whole pages of {page_size}"
        );
        ensure!(
            prefix <= shortest - self.q_tokens,
            "shared_prefix is {prefix}, but lengths include it and the query tokens, and one is {shortest}"
        );
        Ok(())
    }
}
