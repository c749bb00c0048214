//! Where a few neighbouring tokens are in the cache.

use std::ops::Range;

use super::batch::Batch;

/// Tokens scored, weighted and summed together.
pub(super) const TILE: usize = 32;

/// The address of each token's first head, for keys and then values.
#[derive(Default)]
pub(super) struct Tile {
    pub keys: Range<usize>,
    pub data: [[usize; TILE]; 2],
    /// Meaningful for integer caches alone.
    pub scales: [[usize; TILE]; 2],
}

impl Tile {
    /// # Safety
    /// Queries must see all of `keys`, at most [`TILE`] of them, in the pages of `request`.
    pub unsafe fn locate(&mut self, batch: &Batch<'_>, request: usize, keys: Range<usize>) {
        let cache = &batch.problem.cache;
        let mut done = 0;
        while done < keys.len() {
            // SAFETY: the caller's promise.
            let (slot, run) = unsafe { batch.slot(request, keys.start + done) };
            let run = run.min(keys.len() - done);
            for (side, planes) in cache.sides.iter().enumerate() {
                // SAFETY: the batch has checked the page.
                let place = unsafe { cache.place(side, slot) };
                for step in 0..run {
                    self.data[side][done + step] = place.data + step * planes.data.token as usize;
                    self.scales[side][done + step] = place.scales + step * planes.scales.token as usize;
                }
            }
            done += run;
        }
        self.keys = keys;
    }
}
