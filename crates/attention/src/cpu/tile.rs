//! Where a few neighbouring tokens are in the cache.

use std::num::NonZero;
use std::ops::Range;
use std::{iter, mem};

use super::batch::Batch;
use super::memory::read;
use crate::problem::Cache;

/// Tokens scored, weighted and summed together.
pub(super) const TILE: usize = 32;

pub(super) struct Tile {
    pub keys: Range<usize>,
    /// The address of each token's first head, for keys and then values.
    pub data: [[usize; TILE]; 2],
    /// Likewise, for integer caches alone.
    pub scales: [[usize; TILE]; 2],
    /// A bit for each token that is the last of the tile in its page.
    page_ends: u32,
}

impl Tile {
    pub const EMPTY: Self = Self { keys: 0..0, data: [[0; _]; 2], scales: [[0; _]; 2], page_ends: 0 };

    /// The tile's tokens, page by page.
    pub fn pages(&self) -> impl Iterator<Item = Range<usize>> {
        let (mut ends, mut start) = (self.page_ends, 0);
        iter::from_fn(move || {
            let end = NonZero::new(ends)?.trailing_zeros() as usize + 1;
            ends &= ends - 1;
            Some(mem::replace(&mut start, end)..end)
        })
    }

    /// # Safety
    /// Queries must see all of `keys`, at most [`TILE`] of them, in the pages of `request`.
    pub unsafe fn locate(&mut self, batch: &Batch<'_>, request: usize, keys: Range<usize>) {
        let cache = &batch.problem.cache;
        let mut done = 0;
        self.page_ends = 0;
        while done < keys.len() {
            // SAFETY: the caller's promise.
            let (slot, run) = unsafe { batch.slot(request, keys.start + done) };
            let run = run.min(keys.len() - done);
            for (side, planes) in cache.sides.iter().enumerate() {
                // SAFETY: the batch has checked the page.
                let place = unsafe { cache.place(side, slot) };
                count_up(&mut self.data[side][done..done + run], place.data, planes.data.token as usize);
                if cache.format.is_integer() {
                    count_up(
                        &mut self.scales[side][done..done + run],
                        place.scales,
                        planes.scales.token as usize,
                    );
                }
            }
            done += run;
            self.page_ends |= 1 << (done - 1);
        }
        self.keys = keys;
    }

    /// # Safety
    /// The tile must have been located in the integer `cache`, and `head` must be one of its heads.
    pub unsafe fn pairs(&self, cache: &Cache, head: usize) -> Pairs {
        let mut pairs = Pairs { zeros: [[0.0; _]; 2], scales: [[0.0; _]; 2] };
        for (side, planes) in cache.sides.iter().enumerate() {
            let offset = head * planes.scales.head as usize;
            for (token, address) in self.scales[side][..self.keys.len()].iter().enumerate() {
                // SAFETY: the caller's promise.
                [pairs.zeros[side][token], pairs.scales[side][token]] = unsafe { read(address + offset) };
            }
        }
        pairs
    }
}

/// The zero points and scales of one head of a tile of integers, for keys and then values.
pub(super) struct Pairs {
    pub zeros: [[f32; TILE]; 2],
    /// Twice as long as needed, so that a whole tile can be read from any token on.
    scales: [[f32; 2 * TILE]; 2],
}

impl Pairs {
    pub fn scales_from(&self, token: usize) -> [&[f32; TILE]; 2] {
        self.scales.each_ref().map(|scales| scales[token..].first_chunk().expect("the token is in the tile"))
    }
}

fn count_up(addresses: &mut [usize], mut next: usize, stride: usize) {
    for address in addresses {
        *address = next;
        next += stride;
    }
}
