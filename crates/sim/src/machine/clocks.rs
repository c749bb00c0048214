//! Vector clocks: which accesses to shared memory a warp is ordered after.
//!
//! An *actor* is a row of 32 entries: a warp's threads, their `cp.async` copies, every warp's `wgmma`
//! reads, or the bulk copies of 32 mbarriers. An access is stamped with its actor's epoch, and a warp is
//! ordered after it once the warp's vector has that epoch in that entry.

use std::collections::VecDeque;

use super::lanes::{Lanes, each, first, has};

pub const MAX_MBARRIERS: usize = 128;

/// Who made an access, and when. No lanes means no access.
#[derive(Clone, Copy, Default)]
pub struct Stamp {
    pub epoch: u32,
    pub lanes: u32,
    /// The step, the kind of actor and its row, packed to keep shadow memory in cache.
    site: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Actor {
    Thread,
    Atomic,
    Copy,
    Wgmma,
    Bulk,
}

/// The most steps that a stamp can name.
pub const MAX_STEPS: usize = 1 << 22;

impl Stamp {
    fn new(actor: Actor, row: usize, lanes: u32, epoch: u32, step: usize) -> Self {
        Self { epoch, lanes, site: (step << 10 | (actor as usize) << 7 | row) as u32 }
    }

    #[inline(always)]
    pub fn row(self) -> usize {
        self.site as usize & 127
    }

    #[inline(always)]
    pub fn is(self, actor: Actor) -> bool {
        self.site >> 7 & 7 == actor as u32
    }

    pub fn step(self) -> usize {
        self.site as usize >> 10
    }
}

#[derive(Clone, Default)]
struct WarpClock {
    epoch: u32,
    known: Vec<u32>,
    /// The epoch up to which each lane has waited for its own copies. Other lanes learn it at a barrier.
    copied: [u32; 32],
    /// The epoch and lanes of each group of copies in flight, oldest first.
    copy_groups: VecDeque<(u32, u32)>,
    wgmma_groups: VecDeque<u32>,
}

pub struct Clocks {
    warps: Vec<WarpClock>,
    /// What some thread knew when it ran a proxy fence, and so what the async proxy may read.
    fenced: Vec<u32>,
}

/// What one warp knows.
pub struct View<'a> {
    known: &'a [u32],
    copied: &'a [u32; 32],
    fenced: &'a [u32],
    thread_row: usize,
    copy_row: usize,
}

impl View<'_> {
    /// Those of `earlier`'s lanes that an access by `lanes` of this warp is not ordered after.
    #[inline(always)]
    pub fn unordered(&self, earlier: Stamp, lanes: u32) -> u32 {
        let row = earlier.row();
        let known = &self.known[row * 32..][..32];
        let unknown = if earlier.lanes.is_power_of_two() {
            if self.knows(earlier) { 0 } else { earlier.lanes }
        } else {
            Lanes::from_fn(|lane| u32::from(known[lane] < earlier.epoch).wrapping_neg()).mask()
                & earlier.lanes
        };
        if unknown == 0 {
            return 0;
        }
        let own =
            row == self.thread_row || row == self.copy_row && self.copied[first(lanes)] >= earlier.epoch;
        if own { unknown & !lanes } else { unknown }
    }

    /// Whether the whole warp is ordered after the first of a stamp's lanes.
    #[inline(always)]
    pub fn knows(&self, earlier: Stamp) -> bool {
        self.known[earlier.row() * 32 + first(earlier.lanes)] >= earlier.epoch
    }

    /// The common ways in which `unordered` comes to nothing.
    #[inline(always)]
    pub fn plainly_follows(&self, earlier: Stamp, lanes: u32) -> bool {
        self.knows(earlier) && earlier.lanes & earlier.lanes.wrapping_sub(1) == 0
            || earlier.lanes == lanes && earlier.row() == self.thread_row
    }

    #[inline(always)]
    pub fn is_fenced(&self, write: Stamp) -> bool {
        self.fenced[write.row() * 32 + first(write.lanes)] >= write.epoch || write.is(Actor::Bulk)
    }

    /// Names one of a stamp's lanes, for a report.
    pub fn describe(&self, stamp: Stamp, lane: usize) -> String {
        let warps = self.copy_row - self.thread_row;
        let thread = stamp.row() % warps * 32 + lane;
        if stamp.is(Actor::Copy) {
            format!(
                "an asynchronous copy of thread {thread} that was not waited for, or not published by a barrier,"
            )
        } else if stamp.is(Actor::Bulk) {
            "a bulk copy whose mbarrier phase was not waited for,".into()
        } else if stamp.is(Actor::Wgmma) {
            format!("a wgmma of warp {lane} that was not waited for, or not published by a barrier,")
        } else {
            format!("thread {thread}, with no barrier between them,")
        }
    }
}

/// An empty `into` stands for all zeros.
pub fn join(into: &mut Vec<u32>, from: &[u32]) {
    if into.is_empty() {
        return into.extend_from_slice(from);
    }
    // Epochs stay below 2^31, and a signed comparison vectorises everywhere.
    into.iter_mut().zip(from).for_each(|(into, &from)| *into = (*into as i32).max(from as i32) as u32);
}

impl Clocks {
    pub fn new(warps: usize) -> Self {
        let vector = vec![0; (2 * warps + 1) * 32 + MAX_MBARRIERS];
        Self { warps: vec![WarpClock { known: vector.clone(), ..Default::default() }; warps], fenced: vector }
    }

    pub fn reset(&mut self) {
        self.fenced.fill(0);
        for warp in &mut self.warps {
            warp.epoch = 1;
            warp.known.fill(0);
            warp.copied = [0; 32];
            warp.copy_groups.clear();
            warp.wgmma_groups.clear();
        }
    }

    pub fn warps(&self) -> usize {
        self.warps.len()
    }

    fn copy_row(&self, warp: usize) -> usize {
        self.warps.len() + warp
    }

    fn wgmma_row(&self) -> usize {
        2 * self.warps.len()
    }

    /// The entry that counts an mbarrier's completed phases.
    pub fn mbarrier_entry(&self, mbarrier: usize) -> usize {
        (self.wgmma_row() + 1) * 32 + mbarrier
    }

    #[inline(always)]
    pub fn view(&self, warp: usize) -> View<'_> {
        let WarpClock { known, copied, .. } = &self.warps[warp];
        View { known, copied, fenced: &self.fenced, thread_row: warp, copy_row: self.copy_row(warp) }
    }

    /// The stamp of an access that a warp makes now. The caller narrows it to the lanes concerned.
    #[inline(always)]
    pub fn stamp(&self, actor: Actor, warp: usize, step: usize) -> Stamp {
        let (row, lanes) = match actor {
            Actor::Copy => (self.copy_row(warp), 0),
            Actor::Wgmma => (self.wgmma_row(), 1 << warp),
            _ => (warp, 0),
        };
        Stamp::new(actor, row, lanes, self.warps[warp].epoch, step)
    }

    pub fn bulk_stamp(&self, mbarrier: usize, phases_when_done: u32, step: usize) -> Stamp {
        let entry = self.mbarrier_entry(mbarrier);
        Stamp::new(Actor::Bulk, entry / 32, 1 << (entry % 32), phases_when_done, step)
    }

    /// Ends a warp's epoch, and returns it.
    fn tick(&mut self, warp: usize) -> u32 {
        self.warps[warp].epoch += 1;
        self.warps[warp].epoch - 1
    }

    fn publish_own(&mut self, warp: usize, lanes: u32, into: &mut [u32]) {
        let epoch = self.tick(warp);
        for (row, epochs) in [(warp, [epoch; 32]), (self.copy_row(warp), self.warps[warp].copied)] {
            for (lane, entry) in into[row * 32..][..32].iter_mut().enumerate() {
                *entry = if has(lanes, lane) { epochs[lane].max(*entry) } else { *entry };
            }
        }
    }

    /// Adds to a vector all that `lanes` have done or know of.
    pub fn release(&mut self, warp: usize, lanes: u32, into: &mut Vec<u32>) {
        join(into, &self.warps[warp].known);
        self.publish_own(warp, lanes, into);
    }

    /// Adds to a vector every copy that `lanes` have started.
    pub fn release_copies(&mut self, warp: usize, lanes: u32, into: &mut Vec<u32>) {
        join(into, &self.warps[warp].known);
        let epoch = self.tick(warp);
        each(lanes).for_each(|lane| into[self.copy_row(warp) * 32 + lane] = epoch);
    }

    pub fn acquire(&mut self, warp: usize, from: &[u32]) {
        join(&mut self.warps[warp].known, from);
    }

    pub fn synchronise_warp(&mut self, warp: usize, lanes: u32) {
        let mut known = std::mem::take(&mut self.warps[warp].known);
        self.publish_own(warp, lanes, &mut known);
        self.warps[warp].known = known;
    }

    pub fn fence_proxy(&mut self, warp: usize, lanes: u32) {
        let mut fenced = std::mem::take(&mut self.fenced);
        self.release(warp, lanes, &mut fenced);
        self.fenced = fenced;
    }

    pub fn commit_copies(&mut self, warp: usize, lanes: u32) {
        let epoch = self.tick(warp);
        self.warps[warp].copy_groups.push_back((epoch, lanes));
    }

    /// Completes all but the `keep` newest groups of each of `lanes`.
    pub fn wait_for_copies(&mut self, warp: usize, lanes: u32, keep: u32) {
        let WarpClock { copied, copy_groups, .. } = &mut self.warps[warp];
        let mut seen = [0; 32];
        for (epoch, members) in copy_groups.iter_mut().rev() {
            let mut finished = 0;
            for lane in 0..32 {
                let member = has(*members & lanes, lane);
                seen[lane] += u32::from(member);
                let done = member && seen[lane] > keep;
                copied[lane] = copied[lane].max(if done { *epoch } else { 0 });
                finished |= u32::from(done) << lane;
            }
            *members &= !finished;
        }
        copy_groups.retain(|&(_, members)| members != 0);
    }

    pub fn commit_wgmma(&mut self, warp: usize) {
        let epoch = self.tick(warp);
        self.warps[warp].wgmma_groups.push_back(epoch);
    }

    pub fn wait_for_wgmma(&mut self, warp: usize, keep: usize) {
        let entry = self.wgmma_row() * 32 + warp;
        let WarpClock { known, wgmma_groups, .. } = &mut self.warps[warp];
        if let Some(epoch) = wgmma_groups.drain(..wgmma_groups.len().saturating_sub(keep)).next_back() {
            known[entry] = epoch;
        }
    }
}
