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
/// Memory whose translations share a line of the page table, with the smallest pages.
const TRANSLATED: usize = 8 * 4096;
/// In shorter spans, the share of a whole head of a tile would be fetched in one burst.
const LONG_SPAN: usize = 4096;
/// Spans fetched side by side, as the hardware runs only a little ahead of each. More would take registers.
const STREAMS: usize = 2;

#[derive(Default)]
pub(super) struct Prefetcher {
    /// Bytes still to fetch, last first. Each span ends on a line.
    spans: Vec<Range<usize>>,
    /// What is left of the spans in progress.
    streams: [Range<usize>; STREAMS],
    /// The most that a stream takes at once, which leaves some for the others.
    longest: usize,
    bytes_per_work: usize,
    /// Whether spans are short, as with pages of a token or two.
    scattered: bool,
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
        let bytes: usize = self.spans.iter().map(Range::len).sum();
        self.bytes_per_work = (bytes << FRACTION).div_ceil(work);
        // A prefetch waits for its address to be translated. Asked for together, translations overlap.
        self.spans.iter().flat_map(|span| span.clone().step_by(TRANSLATED)).for_each(prefetch);
        self.spans.reverse();
        self.scattered = bytes < self.spans.len() * LONG_SPAN;
        self.longest = bytes.div_ceil(STREAMS).next_multiple_of(LINE);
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
            if axes[0] > axes[1] {
                axes.reverse();
            }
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
    fn finish(&mut self) {
        self.streams.iter_mut().map(mem::take).chain(self.spans.drain(..).rev()).for_each(fetch_now);
    }

    /// How many of `loops` loops should share a [`Self::pace`]: all, which saves instructions, or one.
    #[inline(always)]
    pub fn loops_per_pace(&self, loops: usize) -> usize {
        if self.scattered { 1 } else { loops }
    }

    /// The share of `turns` turns of a loop, each of which does `work` multiply-adds and can fetch `lines`.
    #[inline(always)]
    pub fn pace(&mut self, turns: usize, work: usize, lines: usize) -> Pace {
        let stride = (work * self.bytes_per_work).div_ceil(1 << FRACTION).min(lines * LINE);
        let share = turns.div_ceil(STREAMS) * stride;
        let mut starts = [None; STREAMS];
        for (index, start) in starts.iter_mut().enumerate() {
            if self.streams[index].start + share <= self.streams[index].end || self.refill(index, share) {
                *start = Some(self.streams[index].start);
                self.streams[index].start += share;
            }
        }
        match starts.into_iter().flatten().next() {
            Some(any) => Pace { addresses: starts.map(|start| start.unwrap_or(any)), stride, lines },
            None => Pace { addresses: [ptr::from_ref(self).addr(); _], stride: 0, lines },
        }
    }

    /// Looks for a span of `share` bytes for a stream. Shorter ones go at once, until they have made up the share.
    fn refill(&mut self, index: usize, share: usize) -> bool {
        let (stream, mut fetched) = (&mut self.streams[index], 0);
        while stream.len() < share {
            fetched += stream.len();
            fetch_now(mem::take(stream));
            let Some(span) = self.spans.last_mut().filter(|_| fetched < share) else { return false };
            *stream = span.start..span.end.min(span.start + self.longest);
            span.start = stream.end;
            self.spans.pop_if(|span| span.start == span.end);
        }
        true
    }
}

#[inline(always)]
fn fetch_now(span: Range<usize>) {
    (span.start / LINE..span.end / LINE).for_each(|line| prefetch(line * LINE));
}

/// Lets lines out singly, because a burst fills the core's miss queue and stalls the arithmetic behind it. With
/// nothing to fetch it idles on a cached address, which costs less than a branch.
#[derive(Default)]
pub(super) struct Pace {
    /// The streams take turns.
    addresses: [usize; STREAMS],
    stride: usize,
    lines: usize,
}

impl Pace {
    #[inline(always)]
    pub fn turn(&mut self) {
        let [address, other] = self.addresses;
        for line in 0..self.lines {
            prefetch(address + line * LINE);
        }
        self.addresses = [other, address + self.stride];
    }
}
