//! Reads and checks a call's lengths, pages and scales, before anything is written.

use std::ops::Range;

use warpcell_core::{Result, require};

use super::memory::{Slot, read};
use crate::problem::{Attention, Layout, Plane, Splitting};

/// A problem that is safe to run: every key that one of `queries` sees is in a good page.
pub(super) struct Batch<'a> {
    pub problem: &'a Attention,
    /// Every query token, request by request.
    pub queries: Vec<Query>,
    /// The tokens that all requests read from request 0's pages.
    pub prefix: usize,
    /// Query heads for each KV head.
    pub group: usize,
}

pub(super) struct Query {
    pub request: usize,
    /// Its index on the token axis of q.
    token: usize,
    /// The keys that it sees. The last is its own.
    pub keys: Range<usize>,
}

impl Query {
    pub fn address(&self, plane: &Plane, head: usize) -> usize {
        plane.at(self.request, self.token, head)
    }

    /// `None` for a query before the start of its request.
    pub fn position(&self) -> Option<usize> {
        self.keys.end.checked_sub(1)
    }
}

/// The part of `range` inside `bounds`; if there is none, an empty range.
pub(super) fn clip(range: &Range<usize>, bounds: &Range<usize>) -> Range<usize> {
    let start = range.start.max(bounds.start);
    start..range.end.min(bounds.end).max(start)
}

/// The least range that holds each key in `bounds` that one of `queries` sees.
pub(super) fn seen_by(queries: &[Query], bounds: &Range<usize>) -> Range<usize> {
    let seen = queries.iter().map(|query| clip(&query.keys, bounds)).filter(|keys| !keys.is_empty());
    seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}

impl<'a> Batch<'a> {
    /// # Safety
    /// `problem` must have been validated from host memory that outlives the result.
    pub unsafe fn check(problem: &'a Attention, splitting: Splitting) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { problem.cache.check_fp8_scales() }?;
        // How much a request shares depends on its batch-mates, and would move where its sums are joined.
        let prefix = if splitting.batch_invariant { 0 } else { problem.requests.shared_prefix as usize };
        let group = (problem.heads / problem.cache.kv_heads) as usize;
        let mut batch = Self { problem, queries: Vec::new(), prefix, group };
        for request in 0..problem.requests.batch as usize {
            let (tokens, first) = (batch.query_tokens(request)?, batch.queries.len());
            let length = batch.length(request, tokens.len())?;
            batch.queries.extend(tokens.clone().map(|token| {
                let end = (length + token + 1).saturating_sub(tokens.end);
                Query { request, token, keys: end.saturating_sub(problem.scoring.window as usize)..end }
            }));
            batch.check_pages(request, seen_by(&batch.queries[first..], &(prefix..length)))?;
        }
        batch.check_pages(0, seen_by(&batch.queries, &(0..prefix)))?;
        Ok(batch)
    }

    /// The slot of a key, and how many of the request's slots follow on from it, itself included.
    ///
    /// # Safety
    /// A query must see `position` in the pages of `request`.
    pub unsafe fn slot(&self, request: usize, position: usize) -> (Slot, usize) {
        let Attention { cache, requests, .. } = self.problem;
        let page_size = cache.page_size as usize;
        let (column, token) = (position / page_size, position % page_size);
        // SAFETY: `check` kept the position below the capacity of the table, and checked these entries.
        let slot = unsafe {
            match requests.layout {
                Layout::Paged => {
                    Slot { page: requests.page_table.entry::<u32>(request, column) as usize, token }
                }
                Layout::Dense => Slot { page: request * cache.pages_per_request as usize + column, token },
                Layout::Packed => Slot {
                    page: 0,
                    token: read::<u32>(requests.lengths as usize + 4 * request) as usize + token,
                },
            }
        };
        (slot, page_size - slot.token)
    }

    fn query_tokens(&self, request: usize) -> Result<Range<usize>> {
        let requests = &self.problem.requests;
        if requests.cu_q_lens == 0 {
            return Ok(0..requests.q_tokens as usize);
        }
        // SAFETY: the array has one more entry than there are requests.
        unsafe { cumulative("cu_q_lens", requests.cu_q_lens, request, requests.q_tokens) }
    }

    fn length(&self, request: usize, query_tokens: usize) -> Result<usize> {
        let requests = &self.problem.requests;
        let (capacity, positions, prefix) = (requests.capacity, requests.positions, requests.shared_prefix);
        let (name, length) = if requests.layout == Layout::Packed {
            // SAFETY: the array has one more entry than there are requests.
            ("cu_seq_lens", unsafe { cumulative("cu_seq_lens", requests.lengths, request, capacity) }?.len())
        } else {
            // SAFETY: the array has an entry for each request.
            let length: i32 = unsafe { read(requests.lengths as usize + 4 * request) };
            let fits = u32::try_from(length).is_ok_and(|length| length <= capacity);
            require!(fits, "seq_lens", "gives request {request} {length} tokens, outside 0 to {capacity}");
            ("seq_lens", length as usize)
        };
        require!(
            length <= positions as usize,
            name,
            "gives request {request} {length} tokens, but cos_sin has {positions} positions"
        );
        require!(
            prefix == 0 || length >= prefix as usize + query_tokens || (length == 0 && request > 0),
            name,
            "gives request {request} {length} tokens, too few for a shared prefix of {prefix} and {query_tokens} queries"
        );
        Ok(length)
    }

    fn check_pages(&self, request: usize, keys: Range<usize>) -> Result<()> {
        let Attention { cache, requests, .. } = self.problem;
        let (page_size, pages) = (cache.page_size as usize, cache.pages);
        for column in keys.start / page_size..keys.end.div_ceil(page_size) {
            match requests.layout {
                Layout::Paged => {
                    // SAFETY: lengths have been checked against the width of the table.
                    let page: i32 = unsafe { requests.page_table.entry(request, column) };
                    require!(
                        u32::try_from(page).is_ok_and(|page| page < pages),
                        "page_table",
                        "has page {page} at [{request}, {column}], but the cache has {pages} pages"
                    );
                }
                // SAFETY: likewise, and the cache has a row of pages for each request.
                Layout::Dense => unsafe {
                    cache.check_page_pointers(request * cache.pages_per_request as usize + column)?;
                },
                Layout::Packed => {}
            }
        }
        Ok(())
    }
}

/// # Safety
/// The i32 array at `starts` must have entries `request` and `request + 1`.
unsafe fn cumulative(name: &'static str, starts: u64, request: usize, limit: u32) -> Result<Range<usize>> {
    // SAFETY: the caller's promise.
    let [start, end]: [i32; 2] = unsafe { read(starts as usize + 4 * request) };
    let ordered = [0, start, end, limit as i32].is_sorted();
    require!(
        ordered,
        name,
        "gives request {request} the tokens {start}..{end}, which is no range in 0..{limit}"
    );
    Ok(start as usize..end as usize)
}
