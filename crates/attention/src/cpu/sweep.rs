//! One task: a job's queries against a range of its keys, a tile at a time.

use std::cell::RefCell;
use std::mem;
use std::ops::Range;

use super::batch::{Batch, clip};
use super::math::{self, BLOCK_ROWS, Block, Math, Order, Scoring, Tokens};
use super::memory::{float, pointer, read};
use super::plan::{Job, Task, cut};
use super::prefetch::Prefetcher;
use super::state::{Matrix, States};
use super::tile::{TILE, Tile};
use crate::problem::{Attention, Bias, Format};

/// From this many rows for a head, a tile is widened to f32 once, rather than by each block of rows.
const WIDEN_FROM_ROWS: usize = 16;

#[derive(Default)]
struct Scratch {
    queries: Matrix,
    /// ALiBi's, for each row.
    slopes: Vec<f32>,
    /// Over the segment in progress.
    segment: States,
    /// Over finished segments.
    total: States,
    /// One head of a tile, keys and then values.
    widened: [Matrix; 2],
    /// Queries that see the same part of the tile, and that part.
    runs: Vec<(Range<usize>, Range<usize>)>,
    block: Box<Block>,
    prefetcher: Prefetcher,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

struct Sweep<'a> {
    batch: &'a Batch<'a>,
    job: &'a Job,
    /// For the cache's own format.
    stored: &'a dyn Math,
    /// For f32, if tiles are widened first.
    widened: Option<&'a dyn Math>,
}

type Done<'a> = &'a mut dyn FnMut(&mut States);

/// Gives `done` the state of each of `job`'s rows: over all of its keys, or over each segment of a part of them.
pub(super) fn attend(batch: &Batch<'_>, job: &Job, task: &Task, done: Done<'_>) {
    let cache = &batch.problem.cache;
    math::with_current_level(cache.format, &mut |stored, f32_math| {
        let ragged = cache.sides.iter().any(|side| !(side.dim as usize).is_multiple_of(stored.step()));
        let widen = ragged || (job.rows_per_head() >= WIDEN_FROM_ROWS && cache.format != Format::F32);
        let sweep = Sweep { batch, job, stored, widened: widen.then_some(f32_math) };
        SCRATCH.with_borrow_mut(|scratch| sweep.run(task, scratch, done));
    });
}

impl Sweep<'_> {
    fn run(&self, task: &Task, scratch: &mut Scratch, done: Done<'_>) {
        let (job, cache) = (self.job, &self.batch.problem.cache);
        let [key_dim, value_dim] = cache.sides.map(|side| side.dim as usize);
        scratch.total.reset(job.rows(), value_dim);
        if task.keys.is_empty() {
            return done(&mut scratch.total);
        }
        let mut tiles = cut(task.keys.clone(), TILE);
        let mut fetch_next = |tile: &mut Tile, prefetcher: &mut Prefetcher| {
            // SAFETY: these are some of the job's keys, or none.
            unsafe { tile.locate(self.batch, job.request, tiles.next().unwrap_or(0..0)) };
            prefetcher.aim(cache, tile, &job.kv_heads, job.rows() * TILE * (key_dim + value_dim));
        };
        let mut pair = [Tile::EMPTY; 2];
        let [mut tile, mut next] = pair.each_mut();
        fetch_next(tile, &mut scratch.prefetcher);
        self.load_queries(scratch);
        scratch.segment.reset(job.rows(), value_dim);
        if self.widened.is_some() {
            scratch.widened[0].reset(TILE, key_dim);
            scratch.widened[1].reset(TILE, value_dim);
        }
        while !tile.keys.is_empty() {
            fetch_next(next, &mut scratch.prefetcher);
            self.find_runs(tile, scratch);
            for head in job.kv_heads.clone() {
                self.attend_to_head(tile, head, scratch);
            }
            if tile.keys.end.is_multiple_of(job.segment) || next.keys.is_empty() {
                scratch.total.absorb(&scratch.segment);
                scratch.segment.reset(job.rows(), value_dim);
                if task.part.is_some() || next.keys.is_empty() {
                    self.stored.reorder(scratch.total.values.rows_mut(0, job.rows()), Order::Natural);
                    done(&mut scratch.total);
                    scratch.total.reset(job.rows(), value_dim);
                }
            }
            mem::swap(&mut tile, &mut next);
        }
    }

    fn load_queries(&self, scratch: &mut Scratch) {
        let problem = self.batch.problem;
        let (dim, float) = (problem.cache.sides[0].dim as usize, float(problem.format));
        scratch.queries.reset(self.job.rows(), dim);
        scratch.slopes.clear();
        for index in 0..self.job.rows() {
            let (query, head) = self.job.row(index);
            let (query, row) = (&self.batch.queries[query], &mut scratch.queries.rows_mut(index, 1)[..dim]);
            // SAFETY: the row is one of q's, and the batch has checked positions against RoPE's table.
            unsafe {
                float.read(pointer(query.address(&problem.q, head)), row);
                if let Some(position) = query.position() {
                    problem.rotation.apply(row, position, float);
                }
                scratch.slopes.push(slope(problem, head));
            }
        }
        self.stored.reorder(scratch.queries.rows_mut(0, self.job.rows()), Order::Loaded);
    }

    /// A block of rows never spans two runs, so no key is masked: those that a query cannot see are not touched.
    fn find_runs(&self, tile: &Tile, scratch: &mut Scratch) {
        scratch.runs.clear();
        for (index, query) in self.batch.queries[self.job.queries.clone()].iter().enumerate() {
            let seen = clip(&query.keys, &tile.keys);
            match scratch.runs.last_mut() {
                _ if seen.is_empty() => {}
                Some((queries, keys)) if queries.end == index && *keys == seen => queries.end += 1,
                _ => scratch.runs.push((index..index + 1, seen)),
            }
        }
    }

    fn attend_to_head(&self, tile: &Tile, head: usize, scratch: &mut Scratch) {
        let Attention { cache, scoring: options, .. } = self.batch.problem;
        let Scratch { queries, slopes, segment, widened, runs, block, prefetcher, .. } = scratch;
        let (count, integer) = (tile.keys.len(), cache.format.is_integer());
        // SAFETY: the tile was located in this integer cache, and `head` is one of its heads.
        let pairs = integer.then(|| unsafe { tile.pairs(cache, head) });
        let zeros = |side: usize| pairs.as_ref().map_or(&[0.0; TILE], |pairs| &pairs.zeros[side]);
        let mut sides = [0, 1].map(|side| Tokens {
            addresses: &tile.data[side][..count],
            offset: head * cache.sides[side].data.head as usize,
            zeros: &zeros(side)[..count],
            columns: cache.sides[side].dim as usize,
        });
        let widened_rows;
        if self.widened.is_some() {
            for side in 0..cache.stored_sides() {
                // SAFETY: the tile's rows are in the cache's format.
                unsafe { self.stored.widen(&sides[side], &mut widened[side]) };
            }
            widened_rows = [0, cache.stored_sides() - 1].map(|side| math::row_addresses(&widened[side]));
            for (tokens, rows) in sides.iter_mut().zip(&widened_rows) {
                let columns = tokens.columns.next_multiple_of(self.stored.step());
                *tokens = Tokens { addresses: &rows[..count], offset: 0, columns, ..*tokens };
            }
        }
        let key_scale = match cache.format {
            // SAFETY: `head` is one of the cache's.
            Format::Fp8 => unsafe { cache.sides[0].fp8_scale(head) },
            _ => 1.0,
        };
        let (math, group) = (self.widened.unwrap_or(self.stored), self.batch.group);
        let head_row = (head - self.job.kv_heads.start) * self.job.rows_per_head();

        for (run, seen) in runs.iter() {
            let part = seen.start - tile.keys.start..seen.end - tile.keys.start;
            let [keys, values] = sides.each_ref().map(|tokens| tokens.part(part.clone()));
            let mut scoring = Scoring {
                count: part.len(),
                scale: options.scale * key_scale * self.stored.unit(),
                token_scales: pairs.as_ref().map(|pairs| pairs.scales_from(part.start)),
                soft_cap: options.soft_cap,
                alibi: None,
            };
            let end = head_row + run.end * group;
            for first in (head_row + run.start * group..end).step_by(BLOCK_ROWS) {
                let rows = first..end.min(first + BLOCK_ROWS);
                if options.bias != Bias::None {
                    for (alibi, row) in scoring.alibi.insert([(0.0, 0); _]).iter_mut().zip(rows.clone()) {
                        let own_key = self.batch.queries[self.job.row(row).0].keys.end - 1;
                        *alibi = (slopes[row], (own_key - seen.start) as i32);
                    }
                }
                // SAFETY: the keys and values are in `math`'s format, with whole steps of columns.
                unsafe {
                    math.score(&keys, queries, rows.clone(), block, prefetcher);
                    math.weigh(&scoring, block, segment, rows.clone());
                    math.accumulate(&values, block, &mut segment.values, rows, prefetcher);
                }
            }
        }
    }
}

/// # Safety
/// `head` must be one of the live `problem`'s query heads.
unsafe fn slope(problem: &Attention, head: usize) -> f32 {
    match problem.scoring.bias {
        Bias::None => 0.0,
        // SAFETY: there is a slope for each head.
        Bias::Slopes => unsafe { read(problem.scoring.slopes as usize + 4 * head) },
        Bias::StandardAlibi => {
            let whole = 1 << problem.heads.ilog2();
            let steps = if head < whole { 8 * (head + 1) } else { 4 * (2 * (head - whole) + 1) };
            (-(steps as f32) / whole as f32).exp2()
        }
    }
}
