//! Dependent launches. Until a thread has run `griddepcontrol.wait`, the kernel before may still be reading
//! and writing any global memory.

use fastrand::Rng;

use super::access::Places;
use super::lanes::{Lanes, each, first};
use super::{Block, Warp};
use crate::fault::{Result, fault};

/// Refuses an action that any of `lanes` takes before its wait.
#[inline(always)]
pub fn refuse_early(warp: &Warp, lanes: u32, action: &str) -> Result<()> {
    match warp.early & lanes {
        0 => Ok(()),
        early => Err(fault!(
            LaunchFailed,
            "{action} before griddepcontrol.wait, while the previous kernel may still run"
        )
        .in_lane(first(early))),
    }
}

impl Block {
    #[inline(never)]
    pub(super) fn refuse_early_stores(&self, warp: &Warp, places: &Places, lanes: u32) -> Result<()> {
        let mut global = each(lanes).filter(|&lane| self.global.find(places.pointers[lane], 1).is_some());
        global.try_for_each(|lane| refuse_early(warp, 1 << lane, "a write to global memory"))
    }

    /// Replaces what `lanes` loaded early, an element of `bytes` bytes in each of `values`, with what the memory
    /// might have held. Half the allocations are spared, so that one stale array does not hide another.
    #[inline(never)]
    pub fn make_stale(&self, places: &Places, lanes: u32, bytes: usize, values: &mut [Lanes]) {
        let Some(seed) = self.stale_seed else { return };
        for lane in each(lanes) {
            let address = places.pointers[lane];
            let Some(allocation) = self.global.find(address, 1).filter(|found| !found.in_module) else {
                continue;
            };
            // Sizes and offsets repeat from run to run; addresses do not.
            let mut rng = Rng::with_seed(seed ^ allocation.bytes);
            if rng.bool() {
                continue;
            }
            let seed = rng.u64(..);
            for (offset, values) in (address - allocation.start..).step_by(bytes).zip(values.iter_mut()) {
                let (mut rng, value) = (Rng::with_seed(seed ^ offset), values.0[lane]);
                let stale = match rng.u32(..8) {
                    0 => 0,
                    1 => rng.u32(..),
                    2 => value.wrapping_sub(rng.u32(1..=3)),
                    3 => value.wrapping_add(rng.u32(1..=3)),
                    _ => value,
                };
                values.0[lane] = stale & u32::MAX >> (32 - 8 * bytes);
            }
        }
    }
}
