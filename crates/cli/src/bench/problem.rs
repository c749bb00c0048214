//! A workload's tensors, with several copies of its cache, and the spot check of its result.
//!
//! Set-up is quick because each tensor goes round a small pool of random rows, of a prime count.

use anyhow::{Result, ensure};
use fastrand::Rng;
use warpcell::cuda::Gpu;
use warpcell::{AttentionOptions, DType, Device, Executor, KvCache, NewKv, Rope, Scale, Sequences, Tensor};
use warpcell_conformance::compare::compare;
use warpcell_conformance::draw_random;
use warpcell_conformance::reference::{
    History, Precision, Rotation, Rows, Scoring, attend, decode, is_integer, round_to, row_bytes,
};

use super::memory::Memory;
use super::workload::{HeadOrder, Workload};

const POOL_ROWS: usize = 1021;
const FP8_SCALE: f32 = 0.02;
/// The most entries of a page table, or of a rotation table, which the host builds whole.
const MAX_TABLE_ENTRIES: usize = 1 << 28;
/// The longest history that the spot check holds, as f64 elements.
const MAX_CHECKED_ELEMENTS: usize = 1 << 30;

/// Random rows, as values of q's dtype.
struct Pool {
    values: Vec<f32>,
    dim: usize,
}

impl Pool {
    fn new(rng: &mut Rng, dtype: DType, dim: usize) -> Self {
        let mut values = vec![0.0; POOL_ROWS * dim];
        values.chunks_mut(dim).for_each(|row| draw_random(rng, 0, row));
        round_to(dtype, &mut values);
        Self { values, dim }
    }

    fn row(&self, index: usize) -> Vec<f32> {
        self.values[index % POOL_ROWS * self.dim..][..self.dim].to_vec()
    }
}

/// The keys or the values.
struct Side {
    /// The fused step's new tokens come from here too.
    pool: Pool,
    stored: Rows,
    codes: Memory,
    pairs: Option<Memory>,
    new_tokens: Option<Memory>,
}

pub struct Problem<'w> {
    workload: &'w Workload,
    splits: Option<usize>,
    /// In one copy of the cache.
    pages: usize,
    /// `[batch, width]`, with -1 where no token is visible.
    table: Vec<i32>,
    width: usize,
    queries: Pool,
    sides: Vec<Side>,
    q: Memory,
    out: Memory,
    page_table: Memory,
    seq_lens: Memory,
    cos_sin: Option<Memory>,
}

/// Gives each visible page a shuffled number, and returns how many there are.
fn shuffle_pages(workload: &Workload, table: &mut [i32], width: usize, rng: &mut Rng) -> usize {
    let (page_size, shared) = (workload.page_size(), workload.shared_prefix / workload.page_size());
    let own =
        |length: usize| (workload.first_visible(length) / page_size).max(shared)..length.div_ceil(page_size);
    let pages = shared + workload.lengths.0.iter().map(|&length| own(length).len()).sum::<usize>();
    let mut numbers: Vec<_> = (0..pages as i32).collect();
    rng.shuffle(&mut numbers);
    let (prefix, mut rest) = (&numbers[..shared], numbers[shared..].iter());
    for (row, &length) in table.chunks_mut(width).zip(&workload.lengths.0) {
        row[..shared].copy_from_slice(prefix);
        row[own(length)].iter_mut().zip(&mut rest).for_each(|(entry, &page)| *entry = page);
    }
    pages
}

fn rotation(workload: &Workload) -> Rotation {
    let columns = workload.rotated_columns();
    Rotation { columns, offset: workload.dims()[0] - columns, interleaved: false }
}

/// Only the query tokens' rows are ever read, so only they are worked out.
fn rotation_table(gpu: Option<&'static Gpu>, workload: &Workload, longest: usize) -> Result<Memory> {
    let rope = rotation(workload);
    ensure!(
        longest * rope.columns <= MAX_TABLE_ENTRIES,
        "the rotation table would pass {MAX_TABLE_ENTRIES} entries"
    );
    let mut table = vec![0.0; longest * rope.columns];
    for position in workload.lengths.0.iter().flat_map(|&length| length - workload.q_tokens..length) {
        table[position * rope.columns..][..rope.columns].copy_from_slice(&rope.cos_sin(position));
    }
    Memory::of(gpu, DType::F32, &table, table.len())
}

impl<'w> Problem<'w> {
    pub fn new(
        gpu: Option<&'static Gpu>,
        workload: &'w Workload,
        copies: usize,
        splits: Option<usize>,
    ) -> Result<Self> {
        let (lengths, dtype, [k_dim, v_dim]) = (&workload.lengths.0, workload.q_dtype(), workload.dims());
        let (mut rng, longest) = (Rng::with_seed(0), lengths.iter().copied().max().unwrap_or(0));
        let (width, q_tokens) = (longest.div_ceil(workload.page_size()), lengths.len() * workload.q_tokens);
        ensure!(
            lengths.len() * width <= MAX_TABLE_ENTRIES,
            "the page table would pass {MAX_TABLE_ENTRIES} entries"
        );
        ensure!(
            q_tokens * workload.q_heads <= warpcell::MAX_LENGTH,
            "q would pass {} rows",
            warpcell::MAX_LENGTH
        );
        let checked = (longest - workload.first_visible(longest)) * (k_dim + v_dim);
        ensure!(
            checked <= MAX_CHECKED_ELEMENTS,
            "a request's keys and values would pass {MAX_CHECKED_ELEMENTS} elements a head"
        );
        let mut table = vec![-1; lengths.len() * width];
        let pages = shuffle_pages(workload, &mut table, width, &mut rng);
        let rows = (copies * pages).saturating_mul(workload.page_size() * workload.kv_heads());
        let queries = Pool::new(&mut rng, dtype, k_dim);
        let side = |_| {
            let (pool, mut stored) = (Pool::new(&mut rng, dtype, k_dim), Rows::new(workload.kv_dtype, k_dim));
            for row in pool.values.chunks(k_dim) {
                stored.push(row, FP8_SCALE);
            }
            let repeat =
                |block: &[u8]| Memory::repeating(gpu, block, rows.saturating_mul(block.len() / POOL_ROWS));
            let new_tokens = || Memory::of(gpu, dtype, &pool.values, q_tokens * workload.kv_heads() * k_dim);
            Ok(Side {
                codes: repeat(&stored.codes)?,
                pairs: is_integer(workload.kv_dtype).then(|| repeat(&stored.pairs)).transpose()?,
                new_tokens: workload.fused.then(new_tokens).transpose()?,
                pool,
                stored,
            })
        };
        let seq_lens: Vec<_> = lengths.iter().map(|&length| length as i32).collect();
        Ok(Self {
            sides: (0..workload.stored_sides()).map(side).collect::<Result<_>>()?,
            q: Memory::of(gpu, dtype, &queries.values, q_tokens * workload.q_heads * k_dim)?,
            out: Memory::of(
                gpu,
                dtype,
                &vec![f32::NAN; workload.q_heads * v_dim],
                q_tokens * workload.q_heads * v_dim,
            )?,
            page_table: Memory::of(gpu, DType::I32, &table, table.len())?,
            seq_lens: Memory::of(gpu, DType::I32, &seq_lens, seq_lens.len())?,
            cos_sin: workload.fused.then(|| rotation_table(gpu, workload, longest)).transpose()?,
            workload,
            splits,
            pages,
            table,
            width,
            queries,
        })
    }

    fn cache(&self, copy: usize) -> warpcell::Result<KvCache<'_>> {
        let workload = self.workload;
        let (dtype, page_size, heads) = (workload.kv_dtype, workload.page_size(), workload.kv_heads());
        let [k_columns, v_columns] = workload.dims().map(|dim| row_bytes(dtype, dim) / dtype.size());
        let heads_first = workload.head_order == HeadOrder::Hnd;
        let shape = |columns| {
            if heads_first {
                [self.pages, heads, page_size, columns]
            } else {
                [self.pages, page_size, heads, columns]
            }
        };
        let (keys, values) = (&self.sides[0], &self.sides[self.sides.len() - 1]);
        let v = values.codes.tensor(dtype, &shape(k_columns), copy)?.slice(3, 0..v_columns)?;
        let mut cache = KvCache::new(keys.codes.tensor(dtype, &shape(k_columns), copy)?, v);
        for (scale, side) in [(&mut cache.k_scale, keys), (&mut cache.v_scale, values)] {
            *scale = match &side.pairs {
                Some(pairs) => Some(Scale::Tensor(pairs.tensor(DType::F32, &shape(2), copy)?)),
                None => (dtype == DType::F8E4M3).then_some(Scale::Constant(FP8_SCALE)),
            };
        }
        if heads_first { cache.heads_first() } else { Ok(cache) }
    }

    fn by_token<'a>(&self, memory: &'a Memory, heads: usize, dim: usize) -> warpcell::Result<Tensor<'a>> {
        memory.tensor(
            self.workload.q_dtype(),
            &[self.workload.lengths.0.len(), self.workload.q_tokens, heads, dim],
            0,
        )
    }

    /// Attends to one copy of the cache.
    pub fn call(&self, on: Executor, copy: usize) -> warpcell::Result<()> {
        let workload = self.workload;
        let (batch, [k_dim, v_dim], rope) = (workload.lengths.0.len(), workload.dims(), rotation(workload));
        let new = |side: usize| {
            let memory = self.sides.get(side).and_then(|side| side.new_tokens.as_ref());
            memory.map(|memory| self.by_token(memory, workload.kv_heads(), k_dim)).transpose()
        };
        let positions = workload.lengths.0.iter().copied().max().unwrap_or(0);
        let cos_sin =
            self.cos_sin.as_ref().map(|table| table.tensor(DType::F32, &[positions, rope.columns], 0));
        let new_values = new(1)?;
        let options = AttentionOptions {
            scale: Some(workload.scale()),
            window: workload.window,
            new_kv: new(0)?.map(|k| NewKv { k, v: new_values }),
            rope: cos_sin.transpose()?.map(|cos_sin| Rope {
                cos_sin,
                interleaved: rope.interleaved,
                offset: rope.offset,
            }),
            shared_prefix: workload.shared_prefix,
            batch_invariant: workload.batch_invariant,
            splits: self.splits,
            ..AttentionOptions::default()
        };
        let sequences = Sequences::Paged {
            page_table: self.page_table.tensor(DType::I32, &[batch, self.width], 0)?,
            seq_lens: self.seq_lens.tensor(DType::I32, &[batch], 0)?,
        };
        let (q, out) = (
            self.by_token(&self.q, workload.q_heads, k_dim)?,
            self.by_token(&self.out, workload.q_heads, v_dim)?,
        );
        warpcell::decode_attention(on, q, &self.cache(copy)?, sequences, &options, out)
    }

    /// Compares the first, middle and last query rows of a call on copy 0 with the reference.
    pub fn spot_check(&self, device: Device) -> Result<()> {
        let workload = self.workload;
        let (dtype, heads, q_tokens) = (workload.q_dtype(), workload.q_heads, workload.q_tokens);
        let (rows, v_dim) = (workload.lengths.0.len() * q_tokens * heads, workload.dims()[1]);
        let scoring =
            Scoring { scale: workload.scale().into(), window: workload.window, ..Scoring::default() };
        for row in [0, rows / 2, rows - 1] {
            let (request, token, head) = (row / heads / q_tokens, row / heads % q_tokens, row % heads);
            let (seen, mut q) = (workload.lengths.0[request] + 1 + token - q_tokens, self.queries.row(row));
            if workload.fused {
                rotation(workload).apply(&mut q, seen - 1, dtype);
            }
            let history = self.history(request, head / (heads / workload.kv_heads()));
            let mut expected =
                attend(&q, seen, &history, &scoring, Precision::of(device, dtype, workload.kv_dtype)).out;
            // A key that recurs is rounded alike each time, so those errors add up in step.
            let recurrences = (seen - history.start).div_ceil(POOL_ROWS) as f64;
            expected.iter_mut().for_each(|element| element.tolerance *= recurrences.sqrt());
            let mut bytes = vec![0; v_dim * dtype.size()];
            self.out.read(row * bytes.len(), &mut bytes)?;
            let mut actual = Vec::new();
            decode(dtype, &bytes, &mut actual);
            compare(&format!("out[{request}, {token}, {head}]"), &[v_dim], &actual, &expected)?;
        }
        Ok(())
    }

    fn history(&self, request: usize, head: usize) -> History {
        let workload = self.workload;
        let (length, page_size, heads) =
            (workload.lengths.0[request], workload.page_size(), workload.kv_heads());
        let (dims, start) = (workload.dims(), workload.first_visible(length));
        let mut history = History { start, v_dim: dims[1], ..History::default() };
        for (index, values) in [&mut history.keys, &mut history.values].into_iter().enumerate() {
            let stored_side = index.min(self.sides.len() - 1);
            let (side, mut fresh) = (&self.sides[stored_side], Rows::new(workload.kv_dtype, dims[0]));
            for position in start..length {
                if let Some(token) =
                    (position + workload.q_tokens).checked_sub(length).filter(|_| workload.fused)
                {
                    let mut row = side.pool.row((request * workload.q_tokens + token) * heads + head);
                    if stored_side == 0 {
                        rotation(workload).apply(&mut row, position, workload.q_dtype());
                    }
                    let row = fresh.push(&row, FP8_SCALE);
                    fresh.dequantise(row, dims[index], FP8_SCALE, values);
                    continue;
                }
                let (page, slot) =
                    (self.table[request * self.width + position / page_size] as usize, position % page_size);
                let within = if workload.head_order == HeadOrder::Hnd {
                    head * page_size + slot
                } else {
                    slot * heads + head
                };
                side.stored.dequantise(
                    (page * page_size * heads + within) % POOL_ROWS,
                    dims[index],
                    FP8_SCALE,
                    values,
                );
            }
        }
        history
    }
}
