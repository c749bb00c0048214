//! Fetches the next tile, in the order of memory, at the pace of the arithmetic on this one.
//!
//! The arithmetic visits a head at a time and pages jump, so the hardware's own prefetcher cannot follow it.

use std::ops::Range;
use std::{mem, ptr};

use warpcell_cpu::simd::{LINE, prefetch};

use super::tile::Tile;
use crate::problem::{Cache, Plane};

/// Fractions of a byte are counted in these bits.
const FRACTION: u32 = 16;
/// The smallest page of virtual memory.
const MEMORY_PAGE: usize = 4096;

#[derive(Default)]
pub(super) struct Prefetcher {
    /// Bytes still to fetch, last first. Each span ends on a line.
    spans: Vec<Range<usize>>,
    bytes_per_work: usize,
}

impl Prefetcher {
    /// Plans to fetch `heads` of `tile` over the next `work` multiply-adds.
    pub fn aim(&mut self, cache: &Cache, tile: &Tile, heads: &Range<usize>, work: usize) {
        self.finish();
        for (side, planes) in cache.sides.iter().enumerate().take(cache.stored_sides()) {
            if cache.format.is_integer() {
                self.add_rows(tile, &tile.scales[side], &planes.scales, heads, size_of::<[f32; 2]>());
            }
            self.add_rows(tile, &tile.data[side], &planes.data, heads, cache.bytes_in_row(side));
        }
        // A prefetch waits for its address to be translated. Asked for together, translations overlap.
        self.spans.iter().flat_map(|span| span.clone().step_by(MEMORY_PAGE)).for_each(prefetch);
        self.spans.reverse();
        self.bytes_per_work = (self.spans.iter().map(Range::len).sum::<usize>() << FRACTION).div_ceil(work);
    }

    fn add_rows(
        &mut self,
        tile: &Tile,
        addresses: &[usize],
        plane: &Plane,
        heads: &Range<usize>,
        row_bytes: usize,
    ) {
        for tokens in tile.pages() {
            let start = addresses[tokens.start] + heads.start * plane.head as usize;
            let mut axes = [(plane.head as usize, heads.len()), (plane.token as usize, tokens.len())];
            axes.sort_unstable();
            // An axis whose steps leave no line out joins the span.
            let mut bytes = row_bytes;
            for (stride, count) in axes.iter_mut() {
                if *stride <= bytes + LINE {
                    bytes += (mem::replace(count, 1) - 1) * *stride;
                }
            }
            let [(inner_stride, inner_count), (outer_stride, outer_count)] = axes;
            for outer in 0..outer_count {
                for inner in 0..inner_count {
                    self.add_span(start + outer * outer_stride + inner * inner_stride, bytes);
                }
            }
        }
    }

    fn add_span(&mut self, start: usize, bytes: usize) {
        let span = start / LINE * LINE..(start + bytes).next_multiple_of(LINE);
        match self.spans.last_mut() {
            Some(last) if (last.start..=last.end).contains(&span.start) => last.end = last.end.max(span.end),
            _ => self.spans.push(span),
        }
    }

    /// Fetches whatever is left.
    pub fn finish(&mut self) {
        self.spans.drain(..).rev().for_each(fetch_now);
    }

    /// The share of a loop of `turns` turns, each of which does `work` multiply-adds and can fetch `lines`.
    #[inline(always)]
    pub fn pace(&mut self, turns: usize, work: usize, lines: usize) -> Pace {
        let stride = (work * self.bytes_per_work).div_ceil(1 << FRACTION).min(lines * LINE);
        let (share, mut fetched) = (turns * stride, 0);
        while let Some(span) = self.spans.last_mut() {
            if span.start + share <= span.end {
                span.start += share;
                return Pace { address: span.start - share, stride, lines };
            }
            // The loop follows one span, so a shorter one goes at once.
            fetched += span.end - span.start;
            if fetched > share {
                break;
            }
            fetch_now(span.clone());
            self.spans.pop();
        }
        Pace { address: ptr::from_ref(self).addr(), stride: 0, lines }
    }
}

#[inline(always)]
fn fetch_now(span: Range<usize>) {
    (span.start / LINE..span.end / LINE).for_each(|line| prefetch(line * LINE));
}

/// Lets lines out singly, because a burst fills the core's miss queue and stalls the arithmetic behind it. With
/// nothing to fetch it idles on a cached address, which costs less than a branch.
pub(super) struct Pace {
    address: usize,
    stride: usize,
    lines: usize,
}

impl Pace {
    #[inline(always)]
    pub fn turn(&mut self) {
        for line in 0..self.lines {
            prefetch(self.address + line * LINE);
        }
        self.address += self.stride;
    }
}
