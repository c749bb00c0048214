use warpcell_core::{DType, Device, Error, Result, Tensor, require};

use super::{
    Access, Arguments, Axes, FLOATS, bounded, expect_axes, expect_shape, float_format, plane, table,
};
use crate::problem::{Attention, Bias, Cache, Layout, Requests, Rotation, Scoring, Splitting};
use crate::{Alibi, AttentionOptions, KvCache, MAX_HEADS, MAX_LENGTH, MAX_SPLITS, Rope, Sequences};

pub(crate) fn attention<'t, 'a>(
    device: Device,
    q: &'t Tensor<'a>,
    kv: &'t KvCache<'a>,
    sequences: &'t Sequences<'a>,
    options: &'t AttentionOptions<'a>,
    out: &'t Tensor<'a>,
) -> Result<(Attention, Splitting)> {
    let mut arguments = Arguments::on(device);
    arguments.add_rows("q", q, &FLOATS, Access::Read)?;
    let (axes, batch, q_tokens, heads, dim) = match (q.shape(), &options.cu_q_lens) {
        (&[batch, heads, dim], None) => (Axes::NoToken, batch, 1, heads, dim),
        (&[batch, tokens, heads, dim], None) => (Axes::All, batch, tokens, heads, dim),
        (&[tokens, heads, dim], Some(starts)) => {
            (Axes::NoOuter, starts.len().saturating_sub(1), tokens, heads, dim)
        }
        (shape, _) => {
            let forms =
                "[batch, heads, dim], [batch, tokens, heads, dim], or [tokens, heads, dim] with cu_q_lens";
            return Err(Error::argument("q", format!("has shape {shape:?}, but must be {forms}")));
        }
    };
    let tokens_shape = &q.shape()[..q.shape().len() - 2];
    bounded("q", "rows", tokens_shape.iter().product::<usize>() * heads)?;

    let cache_access = if options.new_kv.is_some() { Access::Write } else { Access::Read };
    let cache = arguments.add_cache(kv, q.dtype(), cache_access)?;
    let (kv_heads, [k_dim, v_dim]) = (cache.kv_heads as usize, cache.sides.map(|side| side.dim as usize));
    require!((1..=MAX_HEADS).contains(&heads), "q", "has {heads} heads, outside 1 to {MAX_HEADS}");
    require!(
        heads.is_multiple_of(kv_heads),
        "q",
        "has {heads} heads, which is no multiple of k_cache's {kv_heads}"
    );
    require!(dim == k_dim, "q", "has head size {dim}, but k_cache has {k_dim}");
    arguments.add_rows("out", out, &[q.dtype()], Access::Write)?;
    expect_shape("out", out, tokens_shape, &[heads, v_dim])?;

    let mut problem = Attention {
        cache,
        requests: arguments.add_sequences(sequences, kv, &cache, batch)?,
        scoring: arguments.add_scoring(options, &cache, heads)?,
        q: plane(q, axes),
        out: plane(out, axes),
        format: float_format(q),
        heads: heads as u32,
        ..Attention::default()
    };
    problem.requests.q_tokens = bounded("q", "tokens", q_tokens)?;
    problem.requests.shared_prefix = shared_prefix(options.shared_prefix, &problem.requests, kv)?;
    if let Some(starts) = &options.cu_q_lens {
        problem.requests.cu_q_lens = arguments.add_vector("cu_q_lens", starts, DType::I32, batch + 1)?;
    }
    if let Some(lse) = &options.lse {
        arguments.add("lse", lse, &[DType::F32], Access::Write)?;
        expect_shape("lse", lse, tokens_shape, &[heads])?;
        problem.lse = plane(lse, axes);
    }
    if let Some(new) = &options.new_kv {
        problem.new_kv = arguments.add_new_kv(new, &cache, q.dtype(), tokens_shape, axes)?;
    }
    if let Some(rope) = &options.rope {
        (problem.rotation, problem.requests.positions) = arguments.add_rope(rope, dim)?;
    }
    if let Some(splits) = options.splits {
        require!((1..=MAX_SPLITS).contains(&splits), "splits", "is {splits}, outside 1 to {MAX_SPLITS}");
    }
    arguments.refuse_overlaps()?;
    let forced = options.splits.map(|splits| splits as u32);
    Ok((problem, Splitting { batch_invariant: options.batch_invariant, forced }))
}

fn shared_prefix(tokens: usize, requests: &Requests, kv: &KvCache<'_>) -> Result<u32> {
    let (has_pages, capacity) =
        (requests.layout == Layout::Paged || kv.page_pointers.is_some(), requests.capacity);
    require!(tokens == 0 || has_pages, "shared_prefix", "needs a page table or page pointers");
    require!(
        tokens <= capacity as usize,
        "shared_prefix",
        "is {tokens}, but a request can hold {capacity} tokens"
    );
    Ok(tokens as u32)
}

impl<'t, 'a> Arguments<'t, 'a> {
    fn add_sequences(
        &mut self,
        sequences: &'t Sequences<'a>,
        kv: &KvCache<'a>,
        cache: &Cache,
        batch: usize,
    ) -> Result<Requests> {
        let mut requests =
            Requests { batch: bounded("q", "requests", batch)?, positions: u32::MAX, ..Requests::default() };
        let dense = matches!(sequences, Sequences::Dense { .. });
        require!(dense || kv.page_pointers.is_none(), "k_pages", "takes seq_lens alone, with no other table");
        let pages_per_request = match sequences {
            Sequences::Paged { page_table, seq_lens } => {
                expect_axes::<4>("k_cache", &kv.k, "[pages, page_size, kv_heads, dim]")?;
                self.add_rows("page_table", page_table, &[DType::I32], Access::Read)?;
                let [_, width] = expect_axes("page_table", page_table, "[batch, pages]")?;
                expect_shape("page_table", page_table, &[batch, width], &[])?;
                requests.page_table = table(page_table);
                requests.lengths = self.add_vector("seq_lens", seq_lens, DType::I32, batch)?;
                width
            }
            Sequences::Dense { seq_lens } => {
                let [rows, ..] = expect_axes::<4>("k_cache", &kv.k, "[batch, capacity, kv_heads, dim]")?;
                let (name, rows) =
                    kv.page_pointers.map_or(("k_cache", rows), |[k, _]| ("k_pages", k.shape()[0]));
                require!(rows >= batch, name, "has {rows} rows, but q has {batch} requests");
                requests.layout = Layout::Dense;
                requests.lengths = self.add_vector("seq_lens", seq_lens, DType::I32, batch)?;
                cache.pages_per_request as usize
            }
            Sequences::Packed { cu_seq_lens } => {
                expect_axes::<3>("k_cache", &kv.k, "[tokens, kv_heads, dim] to go with cu_seq_lens")?;
                requests.layout = Layout::Packed;
                requests.lengths = self.add_vector("cu_seq_lens", cu_seq_lens, DType::I32, batch + 1)?;
                1
            }
        };
        let capacity = pages_per_request.saturating_mul(cache.page_size as usize).min(MAX_LENGTH);
        requests.capacity = if cache.pages == 0 { 0 } else { capacity as u32 };
        Ok(requests)
    }

    fn add_scoring(
        &mut self,
        options: &'t AttentionOptions<'a>,
        cache: &Cache,
        heads: usize,
    ) -> Result<Scoring> {
        let [k_dim, v_dim] = cache.sides.map(|side| side.dim);
        let latent = k_dim > v_dim && (cache.v_in_k != 0 || k_dim as usize > crate::MAX_VALUE_DIM);
        require!(
            options.scale.is_some() || !latent,
            "scale",
            "must be given for MLA: use the model's own key width"
        );
        let scale = options.scale.unwrap_or(1.0 / (k_dim as f32).sqrt());
        require!(scale.is_finite(), "scale", "is {scale}, but must be finite");
        require!(options.window != Some(0), "window", "is 0, but it counts the current token");
        let window = options.window.unwrap_or(MAX_LENGTH).min(MAX_LENGTH) as u32;
        let mut scoring = Scoring { scale, window, ..Scoring::default() };
        if let Some(cap) = options.soft_cap {
            require!(cap.is_normal() && cap > 0.0, "soft_cap", "is {cap}, but must be positive and finite");
            scoring.soft_cap = cap;
        }
        match &options.alibi {
            None => {}
            Some(Alibi::Standard) => scoring.bias = Bias::StandardAlibi,
            Some(Alibi::Slopes(slopes)) => {
                (scoring.bias, scoring.slopes) =
                    (Bias::Slopes, self.add_vector("alibi", slopes, DType::F32, heads)?);
            }
        }
        if let Some(sinks) = &options.sinks {
            scoring.sinks = self.add_vector("sinks", sinks, DType::F32, heads)?;
        }
        Ok(scoring)
    }

    /// Also gives the number of positions in the table.
    fn add_rope(&mut self, rope: &'t Rope<'a>, dim: usize) -> Result<(Rotation, u32)> {
        self.add_rows("cos_sin", &rope.cos_sin, &[DType::F32], Access::Read)?;
        let [positions, rotated] = expect_axes("cos_sin", &rope.cos_sin, "[positions, rotated columns]")?;
        require!(
            rotated > 0 && rotated.is_multiple_of(2),
            "cos_sin",
            "has {rotated} columns, but they come in pairs"
        );
        let (offset, fits) = (rope.offset, rope.offset.saturating_add(rotated) <= dim);
        require!(
            fits,
            "cos_sin",
            "rotates {rotated} columns from column {offset}, but the head size is {dim}"
        );
        let rotation = Rotation {
            cos_sin: table(&rope.cos_sin),
            pairs: rotated as u32 / 2,
            offset: offset as u32,
            interleaved: rope.interleaved.into(),
            unused: 0,
        };
        Ok((rotation, positions.min(MAX_LENGTH) as u32))
    }
}
