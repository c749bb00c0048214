//! Fetches the next tile, in the order of memory, at the pace of the arithmetic on this one.
//!
//! The arithmetic visits a head at a time and pages jump, so the hardware's own prefetcher cannot follow it.

use std::ops::Range;

use warpcell_cpu::simd::{LINE, prefetch};

use super::tile::Tile;
use crate::problem::Cache;

/// Fractions of a line are counted in these bits.
const FRACTION: u32 = 24;

#[derive(Default)]
pub(super) struct Prefetcher {
    /// Line numbers still to fetch, last first.
    spans: Vec<Range<usize>>,
    current: Range<usize>,
    lines_per_work: usize,
    owed: usize,
}

impl Prefetcher {
    /// Plans to fetch `heads` of `tile` over the next `work` multiply-adds.
    pub fn aim(&mut self, cache: &Cache, tile: &Tile, heads: &Range<usize>, work: usize) {
        self.finish();
        for (side, planes) in cache.sides.iter().enumerate().take(cache.stored_sides()) {
            let tokens = tile.keys.len();
            if cache.format.is_integer() {
                self.add_rows(
                    &tile.scales[side][..tokens],
                    heads,
                    planes.scales.head as usize,
                    size_of::<[f32; 2]>(),
                );
            }
            self.add_rows(
                &tile.data[side][..tokens],
                heads,
                planes.data.head as usize,
                cache.bytes_in_row(side),
            );
        }
        self.spans.reverse();
        self.lines_per_work = (self.spans.iter().map(Range::len).sum::<usize>() << FRACTION).div_ceil(work);
        self.owed = 0;
    }

    fn add_rows(&mut self, tokens: &[usize], heads: &Range<usize>, head_stride: usize, row_bytes: usize) {
        let together = if head_stride <= row_bytes + LINE { heads.len() } else { 1 };
        let bytes = (together - 1) * head_stride + row_bytes;
        for head in heads.clone().step_by(together) {
            for token in tokens {
                let start = token + head * head_stride;
                let lines = start / LINE..(start + bytes).div_ceil(LINE);
                match self.spans.last_mut() {
                    Some(last) if (last.start..=last.end).contains(&lines.start) => last.end = lines.end,
                    _ => self.spans.push(lines),
                }
            }
        }
    }

    /// Fetches the share of `work` multiply-adds.
    #[inline(always)]
    pub fn advance(&mut self, work: usize) {
        self.owed += work * self.lines_per_work;
        let lines = self.owed >> FRACTION;
        self.owed &= (1 << FRACTION) - 1;
        self.fetch(lines);
    }

    /// Fetches whatever is left.
    pub fn finish(&mut self) {
        self.fetch(usize::MAX);
    }

    #[inline(always)]
    fn fetch(&mut self, mut lines: usize) {
        loop {
            let now = lines.min(self.current.end - self.current.start);
            for line in self.current.start..self.current.start + now {
                prefetch(line * LINE);
            }
            self.current.start += now;
            lines -= now;
            if lines == 0 {
                return;
            }
            let Some(next) = self.spans.pop() else { return };
            self.current = next;
        }
    }
}
