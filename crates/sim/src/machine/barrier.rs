//! Named barriers and mbarriers.

use super::clocks::{Clocks, MAX_MBARRIERS, join};
use crate::fault::{Result, ensure, fault};

const NAMED_BARRIERS: usize = 16;
const MAX_ARRIVALS: u32 = (1 << 20) - 1;

/// The predicates of the threads at a barrier, for `bar.red`.
#[derive(Clone, Copy, Default)]
pub struct Votes {
    pub yes: u32,
    pub no: u32,
}

pub struct Arrival {
    pub barrier: u32,
    /// None for the whole block.
    pub threads: Option<u32>,
    pub waits: bool,
    pub votes: Votes,
}

#[derive(Default)]
struct Named {
    arrived: usize,
    threads: Option<u32>,
    waiting: u32,
    votes: Votes,
    clock: Vec<u32>,
}

#[derive(Default)]
pub struct Mbarrier {
    offset: usize,
    valid: bool,
    expected: u32,
    pending: u32,
    pending_bytes: i64,
    /// Phases completed since `init`, and since the block began.
    pub phase: u32,
    pub phases_ever: u32,
    /// What the arrivals so far have released, and what those of completed phases did.
    pub gathering: Vec<u32>,
    pub completed: Vec<u32>,
    clock_entry: usize,
}

impl Mbarrier {
    /// Counts arrivals and a change in the bytes awaited, and ends the phase if nothing is left.
    pub fn advance(&mut self, arrivals: u32, bytes: i64) -> Result<()> {
        ensure!(arrivals <= self.pending, LaunchFailed, "more arrivals than the mbarrier's phase expects");
        self.pending -= arrivals;
        self.pending_bytes += bytes;
        let in_range = self.pending_bytes.abs() <= i64::from(MAX_ARRIVALS);
        ensure!(in_range, LaunchFailed, "an mbarrier cannot await {} bytes", self.pending_bytes);
        if self.pending == 0 && self.pending_bytes == 0 {
            self.pending = self.expected;
            self.phase += 1;
            self.phases_ever += 1;
            join(&mut self.completed, &self.gathering);
            self.completed[self.clock_entry] = self.phases_ever;
        }
        Ok(())
    }

    pub fn invalidate(&mut self) {
        self.valid = false;
    }
}

#[derive(Default)]
pub struct Barriers {
    live_warps: usize,
    named: [Named; NAMED_BARRIERS],
    /// The warps held at a named barrier.
    waiting: u32,
    /// The votes at the barrier that each warp last passed.
    outcomes: [Votes; 32],
    pub mbarriers: Vec<Mbarrier>,
}

impl Barriers {
    pub fn reset(&mut self, warps: usize) {
        *self = Self { live_warps: warps, ..Self::default() };
    }

    pub fn arrive(&mut self, clocks: &mut Clocks, warp: usize, lanes: u32, arrival: Arrival) -> Result<()> {
        let Arrival { barrier: id, threads, waits, votes } = arrival;
        ensure!((id as usize) < NAMED_BARRIERS, IllegalInstruction, "there is no barrier {id}");
        let whole_warps = threads.is_none_or(|threads| threads > 0 && threads % 32 == 0);
        ensure!(whole_warps, IllegalInstruction, "a barrier's thread count must be a multiple of 32");
        let barrier = &mut self.named[id as usize];
        let count = |threads: Option<u32>| threads.map_or(self.live_warps, |threads| threads as usize / 32);
        let agreed = barrier.arrived == 0 || count(barrier.threads) == count(threads);
        ensure!(agreed, IllegalInstruction, "warps disagree on the thread count of barrier {id}");
        barrier.threads = threads;
        barrier.arrived += 1;
        barrier.votes = Votes { yes: barrier.votes.yes + votes.yes, no: barrier.votes.no + votes.no };
        barrier.waiting |= u32::from(waits) << warp;
        self.waiting |= barrier.waiting;
        clocks.release(warp, lanes, &mut barrier.clock);
        self.open_if_full(id as usize, clocks);
        Ok(())
    }

    fn open_if_full(&mut self, id: usize, clocks: &mut Clocks) {
        let barrier = &mut self.named[id];
        if barrier.arrived < barrier.threads.map_or(self.live_warps, |threads| threads as usize / 32) {
            return;
        }
        for warp in super::lanes::each(barrier.waiting) {
            clocks.acquire(warp, &barrier.clock);
            self.outcomes[warp] = barrier.votes;
        }
        self.waiting &= !barrier.waiting;
        barrier.clock.clear();
        *barrier = Named { clock: std::mem::take(&mut barrier.clock), ..Named::default() };
    }

    /// A warp has exited, so barriers of the whole block no longer wait for it.
    pub fn depart(&mut self, clocks: &mut Clocks) {
        self.live_warps -= 1;
        (0..NAMED_BARRIERS).for_each(|id| self.open_if_full(id, clocks));
    }

    /// None while the warp is held.
    pub fn passed(&self, warp: usize) -> Option<Votes> {
        (self.waiting >> warp & 1 == 0).then(|| self.outcomes[warp])
    }

    pub fn init_mbarrier(&mut self, clocks: &Clocks, offset: usize, count: u32) -> Result<()> {
        ensure!(
            (1..=MAX_ARRIVALS).contains(&count),
            IllegalInstruction,
            "an mbarrier cannot count to {count}"
        );
        let known = self.mbarriers.iter().position(|mbarrier| mbarrier.offset == offset);
        let index = known.unwrap_or(self.mbarriers.len());
        ensure!(index < MAX_MBARRIERS, NotSupported, "a block may have at most {MAX_MBARRIERS} mbarriers");
        if known.is_none() {
            self.mbarriers.push(Mbarrier::default());
        }
        self.mbarriers[index] = Mbarrier {
            offset,
            valid: true,
            expected: count,
            pending: count,
            phases_ever: self.mbarriers[index].phases_ever,
            clock_entry: clocks.mbarrier_entry(index),
            ..Mbarrier::default()
        };
        Ok(())
    }

    pub fn find_mbarrier(&self, offset: usize) -> Result<usize> {
        let found = self.mbarriers.iter().position(|mbarrier| mbarrier.offset == offset && mbarrier.valid);
        found.ok_or_else(|| fault!(LaunchFailed, "no mbarrier was initialised at shared byte {offset}"))
    }
}
