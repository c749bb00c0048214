//! Cuts a batch into tasks for the pool.
//!
//! A row's keys are summed a segment at a time, and its segments are then joined in order. Where segments end
//! depends on the request alone, and whether they run on one thread or many changes no arithmetic. So neither the
//! thread count nor the rest of the batch can change a row's bits.

use std::cmp::Reverse;
use std::ops::Range;

use super::batch::{Batch, clip, seen_by};
use super::math::BLOCK_ROWS;
use super::tile::TILE;
use crate::problem::Splitting;

/// A request has about this many segments, so that one long request can occupy many threads.
const SEGMENTS: usize = 32;
/// Joining a segment costs about as much as attending to 8 keys.
const SHORTEST_SEGMENT: usize = 256;
/// No f32 sum runs over more keys than this, which bounds rounding error at any length.
const LONGEST_SEGMENT: usize = 4096;
/// Query rows in a job: enough to hide reading the cache, while their queries and sums stay near the core.
const JOB_ROWS: usize = 64;
/// A job takes neighbouring heads until a token's keys fill this many bytes, as memory is slow in shorter runs.
const RUN_BYTES: usize = 8192;
/// Multiply-adds worth waking a thread for.
const LEAST_TASK_COST: usize = 1 << 18;

/// Some queries against some keys. Its rows go by KV head, then query, then head in the group.
#[derive(Debug, Clone)]
pub(super) struct Job {
    /// Indices into the batch's queries.
    pub queries: Range<usize>,
    pub kv_heads: Range<usize>,
    /// The request whose pages hold the keys.
    pub request: usize,
    /// Each of them is seen by one of the queries.
    pub keys: Range<usize>,
    /// Segments end at multiples of this, which is a multiple of [`TILE`].
    pub segment: usize,
    group: usize,
}

impl Job {
    pub fn rows_per_head(&self) -> usize {
        self.queries.len() * self.group
    }

    pub fn rows(&self) -> usize {
        self.kv_heads.len() * self.rows_per_head()
    }

    /// A row's query and query head.
    pub fn row(&self, row: usize) -> (usize, usize) {
        let (kv_head, row) = (self.kv_heads.start + row / self.rows_per_head(), row % self.rows_per_head());
        (self.queries.start + row / self.group, kv_head * self.group + row % self.group)
    }
}

/// A whole job, or some neighbouring segments of one.
pub(super) struct Task {
    pub job: usize,
    pub keys: Range<usize>,
    /// Where the first segment's result waits for its [`Join`]. The others follow it.
    pub part: Option<usize>,
}

/// Some rows of a job whose segments were shared among tasks.
pub(super) struct Join {
    pub job: usize,
    pub rows: Range<usize>,
    pub parts: Range<usize>,
}

#[derive(Default)]
pub(super) struct Plan {
    pub jobs: Vec<Job>,
    /// Largest first.
    pub tasks: Vec<Task>,
    pub joins: Vec<Join>,
    pub parts: usize,
}

/// `range` cut at each multiple of `step`.
pub(super) fn cut(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    (range.start / step..range.end.div_ceil(step))
        .map(move |index| clip(&range, &(index * step..(index + 1) * step)))
}

/// `range` in as few near-equal pieces as have at most `most` each.
fn share_out(range: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let (start, len) = (range.start, range.len());
    let count = len.div_ceil(most.max(1));
    (0..count).map(move |index| start + index * len / count..start + (index + 1) * len / count)
}

impl Plan {
    /// Queries of many requests together, against the keys that they share.
    pub fn shared_prefix(batch: &Batch<'_>, splitting: Splitting) -> Self {
        let jobs = query_blocks(batch, 0..batch.queries.len(), 0, 0..batch.prefix, splitting);
        Self::schedule(batch, jobs.collect())
    }

    /// Each request's queries against the rest of its keys.
    pub fn own_keys(batch: &Batch<'_>, splitting: Splitting) -> Self {
        let (mut jobs, mut first) = (Vec::new(), 0);
        for queries in batch.queries.chunk_by(|a, b| a.request == b.request) {
            let (indices, keys) = (first..first + queries.len(), batch.prefix..usize::MAX);
            jobs.extend(query_blocks(batch, indices, queries[0].request, keys, splitting));
            first += queries.len();
        }
        Self::schedule(batch, jobs)
    }

    /// Divides `blocks`, which each have all the heads, by head and then by segment.
    fn schedule(batch: &Batch<'_>, blocks: Vec<Job>) -> Self {
        let (cache, threads) = (&batch.problem.cache, warpcell_cpu::threads());
        let columns = (cache.sides[0].dim + cache.sides[1].dim) as usize;
        // Fewer rows than a block wait on memory, and take as long. Even with no keys, rows must be written.
        let head_cost =
            |job: &Job, keys: usize| job.rows_per_head().max(BLOCK_ROWS) * columns * (keys + TILE);
        let cost = |job: &Job, keys: usize| job.kv_heads.len().saturating_mul(head_cost(job, keys));
        let total = blocks.iter().map(|block| cost(block, block.keys.len())).fold(0, usize::saturating_add);
        let share = (total / threads).max(LEAST_TASK_COST);

        let mut jobs = Vec::with_capacity(blocks.len());
        for block in blocks {
            let heads = (RUN_BYTES / cache.bytes_in_row(0))
                .min(JOB_ROWS / block.rows_per_head())
                .min(share / head_cost(&block, block.keys.len().min(block.segment)));
            jobs.extend(
                share_out(block.kv_heads.clone(), heads).map(|kv_heads| Job { kv_heads, ..block.clone() }),
            );
        }
        jobs.sort_by_key(|job| Reverse(cost(job, job.keys.len())));

        // A job stays whole if the jobs after it can occupy the other threads for as long.
        let (mut plan, mut left) = (Self::default(), total);
        for job in jobs {
            let whole = cost(&job, job.keys.len());
            let split = job.keys.len() > job.segment && whole > (left / threads).max(LEAST_TASK_COST);
            if split {
                // A task's first tile is not prefetched, so tasks start long and shrink as the work runs out.
                let (each, mut ahead) = (cost(&job, job.segment), left);
                plan.add_split(job, || {
                    let segments = (ahead / (2 * threads) / each).max(1);
                    ahead = ahead.saturating_sub(segments * each);
                    segments
                });
            } else {
                plan.tasks.push(Task { job: plan.jobs.len(), keys: job.keys.clone(), part: None });
                plan.jobs.push(job);
            }
            left = left.saturating_sub(whole);
        }
        plan.tasks.sort_by_key(|task| Reverse(cost(&plan.jobs[task.job], task.keys.len())));
        plan
    }

    /// `segments` says how many each task in turn may take.
    fn add_split(&mut self, added: Job, mut segments: impl FnMut() -> usize) {
        let (job, first, mut start) = (self.jobs.len(), self.parts, added.keys.start);
        while start < added.keys.end {
            let end = (start / added.segment + segments()).saturating_mul(added.segment).min(added.keys.end);
            self.tasks.push(Task { job, keys: start..end, part: Some(self.parts) });
            self.parts += cut(start..end, added.segment).count();
            start = end;
        }
        let rows = share_out(0..added.rows(), JOB_ROWS / (self.parts - first));
        self.joins.extend(rows.map(|rows| Join { job, rows, parts: first..self.parts }));
        self.jobs.push(added);
    }
}

/// Jobs with all the heads, for `queries` against the keys of `request` that they see within `bounds`.
fn query_blocks(
    batch: &Batch<'_>,
    queries: Range<usize>,
    request: usize,
    bounds: Range<usize>,
    splitting: Splitting,
) -> impl Iterator<Item = Job> {
    let length = seen_by(&batch.queries[queries.clone()], &bounds).len();
    let wanted = match splitting.forced {
        Some(parts) => length.div_ceil(parts as usize),
        None => length.div_ceil(SEGMENTS).max(SHORTEST_SEGMENT),
    };
    let segment = wanted.clamp(TILE, LONGEST_SEGMENT).next_multiple_of(TILE);
    share_out(queries, JOB_ROWS / batch.group).map(move |queries| Job {
        keys: seen_by(&batch.queries[queries.clone()], &bounds),
        queries,
        kv_heads: 0..batch.problem.cache.kv_heads as usize,
        request,
        segment,
        group: batch.group,
    })
}
