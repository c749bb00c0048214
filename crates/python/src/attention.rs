//! The attention operators. Their doc comments are the Python docstrings.

#![expect(clippy::too_many_arguments, reason = "these are Python's keyword arguments")]

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use warpcell::{Alibi, AttentionOptions, DType, KvCache, NewKv, Rope, Scale, Sequences, Tensor};

use crate::arrays::{Arrays, Model};
use crate::framework::Framework;
use crate::scalars::{Given, count, flag, real};
use crate::{bad_value, exception};

/// Attend each request's query tokens to its cached keys and values.
///
/// A score is `q . k * scale`, then soft-capped, then biased by ALiBi. A request's queries are its last
/// tokens, and each sees the keys up to its own position. On CUDA the work is queued on the current stream,
/// may be captured in a graph, and never waits for the GPU; see `check_faults`.
///
/// Args:
///     q: `[batch, heads, dim]` or `[batch, tokens, heads, dim]`, in float16, bfloat16 or float32.
///     k_cache, v_cache: `[pages, page_size, kv_heads, dim]`, in q's dtype, float8_e4m3fn, int8, or uint8
///         with two 4-bit codes a byte. For MLA, `v_cache` is `k_cache[..., :512]`.
///     page_table: int32 `[batch, pages]`. With None the caches are `[batch, capacity, kv_heads, dim]`.
///     seq_lens: int32 `[batch]`, counting the query tokens.
///     scale: Defaults to `dim ** -0.5`. MLA has no default.
///     window: How many keys a query sees, counting its own.
///     soft_cap: Scores become `soft_cap * tanh(score / soft_cap)`.
///     alibi: True for the standard slopes, or float32 `[heads]`.
///     sinks: float32 `[heads]`: the score of one more key, whose value is zero.
///     k_scale, v_scale: For fp8, a float, or float32 `[1]` or `[kv_heads]`. For integers, float32
///         `[pages, page_size, kv_heads, 2]`, holding `(zero, scale)`.
///     heads_first: The caches and their scales have `kv_heads` before the token axis.
///     cu_seq_lens: int32 `[batch + 1]`, in place of `page_table` and `seq_lens`, for requests that lie end
///         to end in caches of `[tokens, kv_heads, dim]`.
///     k_pages, v_pages: int64 `[batch, pages]` of page addresses, in place of `page_table`. The caches are
///         then any one page. The addresses are trusted: a wrong one can crash the process.
///     cu_q_lens: int32 `[batch + 1]`, for requests with different numbers of queries. `q` is then
///         `[tokens, heads, dim]`.
///     k, v: The query tokens' keys and values, which are stored in the cache before attending.
///     cos_sin: float32 `[positions, rotated]`, cosines then sines, to rotate `q` and `k` by.
///     rope_interleaved: Rotate neighbouring columns (GPT-J), not the two halves (NeoX, Llama).
///     rope_offset: The first rotated column.
///     shared_prefix: Every request starts with this many of request 0's tokens, in the same pages.
///     batch_invariant: Give a request the same bits whatever else is in the batch.
///     splits: Divide each request's keys into this many parts, where the planner would choose.
///     out: Where to write the result.
///     lse: float32, shaped as `out` without its last axis: where to write the log-sum-exp of the scores.
///     return_lse: Return `(out, lse)`.
///
/// Returns:
///     An array of q's kind, dtype and shape, with the values' head size.
#[pyfunction]
#[pyo3(signature = (
    q, k_cache, v_cache, page_table=None, seq_lens=None, *, scale=None, window=None, soft_cap=None, alibi=None,
    sinks=None, k_scale=None, v_scale=None, heads_first=None, cu_seq_lens=None, k_pages=None, v_pages=None,
    cu_q_lens=None, k=None, v=None, cos_sin=None, rope_interleaved=None, rope_offset=None, shared_prefix=None,
    batch_invariant=None, splits=None, out=None, lse=None, return_lse=None,
))]
pub(crate) fn decode_attention<'py>(
    q: &Bound<'py, PyAny>,
    k_cache: &Bound<'py, PyAny>,
    v_cache: &Bound<'py, PyAny>,
    page_table: Given<'_, 'py>,
    seq_lens: Given<'_, 'py>,
    scale: Given<'_, 'py>,
    window: Given<'_, 'py>,
    soft_cap: Given<'_, 'py>,
    alibi: Given<'_, 'py>,
    sinks: Given<'_, 'py>,
    k_scale: Given<'_, 'py>,
    v_scale: Given<'_, 'py>,
    heads_first: Given<'_, 'py>,
    cu_seq_lens: Given<'_, 'py>,
    k_pages: Given<'_, 'py>,
    v_pages: Given<'_, 'py>,
    cu_q_lens: Given<'_, 'py>,
    k: Given<'_, 'py>,
    v: Given<'_, 'py>,
    cos_sin: Given<'_, 'py>,
    rope_interleaved: Given<'_, 'py>,
    rope_offset: Given<'_, 'py>,
    shared_prefix: Given<'_, 'py>,
    batch_invariant: Given<'_, 'py>,
    splits: Given<'_, 'py>,
    out: Option<Bound<'py, PyAny>>,
    lse: Option<Bound<'py, PyAny>>,
    return_lse: Given<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let arrays = Arrays::default();
    let queries = arrays.view("q", q)?;
    let cache = cache(&arrays, [k_cache, v_cache], [k_scale, v_scale], [k_pages, v_pages], heads_first)?;
    let sequences = sequences(&arrays, page_table, seq_lens, cu_seq_lens)?;
    let Some((_, rows @ [_, _, ..])) = queries.shape().split_last() else {
        return Err(bad_value("q", format!("has shape {:?}, but needs 3 or 4 axes", queries.shape())));
    };
    let value_dim = cache.v.shape().last().map_or(0, |size| size << u32::from(cache.v.dtype() == DType::U8));
    let outputs = Outputs::new(Model::new("q", q, &queries)?, rows, value_dim, out, lse, return_lse)?;
    let options = AttentionOptions {
        scale: real("scale", scale)?,
        window: count("window", window)?,
        soft_cap: real("soft_cap", soft_cap)?,
        alibi: match array(&arrays, "alibi", alibi)? {
            Some(slopes) => Some(Alibi::Slopes(slopes)),
            None => flag("alibi", alibi)?.then_some(Alibi::Standard),
        },
        sinks: arrays.optional("sinks", sinks)?,
        lse: arrays.optional("lse", outputs.lse.as_ref())?,
        cu_q_lens: arrays.optional("cu_q_lens", cu_q_lens)?,
        new_kv: match (k, v) {
            (Some(k), v) => Some(NewKv { k: arrays.view("k", k)?, v: arrays.optional("v", v)? }),
            (None, Some(_)) => return Err(bad_value("k", "is missing, but v is given")),
            (None, None) => None,
        },
        rope: rope(&arrays, cos_sin, rope_interleaved, rope_offset)?,
        shared_prefix: count("shared_prefix", shared_prefix)?.unwrap_or(0),
        batch_invariant: flag("batch_invariant", batch_invariant)?,
        splits: count("splits", splits)?,
    };
    let out = arrays.view("out", &outputs.out)?;
    arrays
        .place()
        .run(q.py(), |on| warpcell::decode_attention(on, queries, &cache, sequences, &options, out))?;
    outputs.finish()
}

/// Store keys and values in the cache, quantising them if it is quantised.
///
/// Args:
///     k, v: `[tokens, kv_heads, dim]`. `v` is None when `v_cache` is a view of `k_cache`.
///     k_cache, v_cache, k_scale, v_scale, heads_first, k_pages, v_pages: As for `decode_attention`. An
///         integer cache's scales are written too.
///     slots: int32 or int64 `[tokens]`, each `page * page_size + token`, with no repeats. A negative slot
///         marks padding, and is skipped.
#[pyfunction]
#[pyo3(signature = (
    k, v, k_cache, v_cache, slots, *, k_scale=None, v_scale=None, heads_first=None, k_pages=None, v_pages=None,
))]
pub(crate) fn append_kv<'py>(
    k: &Bound<'py, PyAny>,
    v: Given<'_, 'py>,
    k_cache: &Bound<'py, PyAny>,
    v_cache: &Bound<'py, PyAny>,
    slots: &Bound<'py, PyAny>,
    k_scale: Given<'_, 'py>,
    v_scale: Given<'_, 'py>,
    heads_first: Given<'_, 'py>,
    k_pages: Given<'_, 'py>,
    v_pages: Given<'_, 'py>,
) -> PyResult<()> {
    let arrays = Arrays::default();
    let new = NewKv { k: arrays.view("k", k)?, v: arrays.optional("v", v)? };
    let cache = cache(&arrays, [k_cache, v_cache], [k_scale, v_scale], [k_pages, v_pages], heads_first)?;
    let slots = arrays.view("slots", slots)?;
    arrays.place().run(k.py(), |on| warpcell::append_kv(on, new, &cache, slots))
}

/// Combine attention over disjoint sets of keys into attention over all of them.
///
/// Args:
///     values: `[rows, parts, heads, dim]`: the output of each part.
///     lses: float32 `[rows, parts, heads]`: their log-sum-exps. A part with -inf counts for nothing.
///     out, lse, return_lse: As for `decode_attention`.
///
/// Returns:
///     An array of `values`' kind and dtype, `[rows, heads, dim]`.
#[pyfunction]
#[pyo3(signature = (values, lses, *, out=None, lse=None, return_lse=None))]
pub(crate) fn merge_states<'py>(
    values: &Bound<'py, PyAny>,
    lses: &Bound<'py, PyAny>,
    out: Option<Bound<'py, PyAny>>,
    lse: Option<Bound<'py, PyAny>>,
    return_lse: Given<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let arrays = Arrays::default();
    let (parts, lses) = (arrays.view("values", values)?, arrays.view("lses", lses)?);
    let &[rows, _, heads, dim] = parts.shape() else {
        let reason = format!("has shape {:?}, but must be [rows, parts, heads, dim]", parts.shape());
        return Err(bad_value("values", reason));
    };
    let outputs =
        Outputs::new(Model::new("values", values, &parts)?, &[rows, heads], dim, out, lse, return_lse)?;
    let (out, lse) = (arrays.view("out", &outputs.out)?, arrays.optional("lse", outputs.lse.as_ref())?);
    arrays.place().run(values.py(), |on| warpcell::merge_states(on, parts, lses, out, lse))?;
    outputs.finish()
}

/// The caller's outputs, or new ones.
struct Outputs<'py> {
    out: Bound<'py, PyAny>,
    lse: Option<Bound<'py, PyAny>>,
    return_lse: bool,
}

impl<'py> Outputs<'py> {
    fn new(
        model: Model<'_, 'py>,
        rows: &[usize],
        dim: usize,
        out: Option<Bound<'py, PyAny>>,
        mut lse: Option<Bound<'py, PyAny>>,
        return_lse: Given<'_, 'py>,
    ) -> PyResult<Self> {
        let return_lse = flag("return_lse", return_lse)?;
        if return_lse && lse.is_none() {
            lse = Some(model.empty_f32(rows)?);
        }
        let out = out.map_or_else(|| model.empty(rows, dim), Ok)?;
        Ok(Self { out, lse, return_lse })
    }

    fn finish(self) -> PyResult<Bound<'py, PyAny>> {
        let py = self.out.py();
        if self.return_lse { (self.out, self.lse).into_bound_py_any(py) } else { Ok(self.out) }
    }
}

/// A view of an argument that may also be a scalar.
fn array<'a>(arrays: &'a Arrays, name: &'static str, value: Given<'a, '_>) -> PyResult<Option<Tensor<'a>>> {
    match value {
        Some(value) if Framework::of(value)?.is_some() => arrays.view(name, value).map(Some),
        _ => Ok(None),
    }
}

fn cache<'a, 'py>(
    arrays: &'a Arrays,
    [k, v]: [&'a Bound<'py, PyAny>; 2],
    [k_scale, v_scale]: [Given<'a, 'py>; 2],
    [k_pages, v_pages]: [Given<'a, 'py>; 2],
    heads_first: Given<'_, '_>,
) -> PyResult<KvCache<'a>> {
    let scale = |name, value| match array(arrays, name, value)? {
        Some(scales) => Ok(Some(Scale::Tensor(scales))),
        None => real(name, value).map(|scale| scale.map(Scale::Constant)),
    };
    let mut cache = KvCache::new(arrays.view("k_cache", k)?, arrays.view("v_cache", v)?);
    (cache.k_scale, cache.v_scale) = (scale("k_scale", k_scale)?, scale("v_scale", v_scale)?);
    if flag("heads_first", heads_first)? {
        cache = cache.heads_first().map_err(exception)?;
    }
    match (arrays.optional("k_pages", k_pages)?, arrays.optional("v_pages", v_pages)?) {
        (None, None) => Ok(cache),
        // SAFETY: no one can check an address; the docstring passes the duty to the Python caller.
        (Some(k_pages), Some(v_pages)) => Ok(unsafe { cache.with_page_pointers(k_pages, v_pages) }),
        (Some(_), None) => Err(bad_value("v_pages", "is missing, but k_pages is given")),
        (None, Some(_)) => Err(bad_value("k_pages", "is missing, but v_pages is given")),
    }
}

fn sequences<'a, 'py>(
    arrays: &'a Arrays,
    page_table: Given<'a, 'py>,
    seq_lens: Given<'a, 'py>,
    cu_seq_lens: Given<'a, 'py>,
) -> PyResult<Sequences<'a>> {
    let (page_table, seq_lens) =
        (arrays.optional("page_table", page_table)?, arrays.optional("seq_lens", seq_lens)?);
    match (page_table, seq_lens, arrays.optional("cu_seq_lens", cu_seq_lens)?) {
        (Some(page_table), Some(seq_lens), None) => Ok(Sequences::Paged { page_table, seq_lens }),
        (None, Some(seq_lens), None) => Ok(Sequences::Dense { seq_lens }),
        (None, None, Some(cu_seq_lens)) => Ok(Sequences::Packed { cu_seq_lens }),
        (_, None, None) => Err(bad_value("seq_lens", "is missing")),
        (_, _, Some(_)) => {
            Err(bad_value("cu_seq_lens", "replaces page_table and seq_lens, but one is given"))
        }
    }
}

fn rope<'a>(
    arrays: &'a Arrays,
    cos_sin: Given<'a, '_>,
    interleaved: Given<'_, '_>,
    offset: Given<'_, '_>,
) -> PyResult<Option<Rope<'a>>> {
    let (interleaved, offset) =
        (flag("rope_interleaved", interleaved)?, count("rope_offset", offset)?.unwrap_or(0));
    match arrays.optional("cos_sin", cos_sin)? {
        Some(cos_sin) => Ok(Some(Rope { cos_sin, interleaved, offset })),
        None if interleaved || offset != 0 => {
            Err(bad_value("cos_sin", "is missing, but a RoPE option is set"))
        }
        None => Ok(None),
    }
}
