//! Shadow memory: the last write and the latest reads of every byte of shared memory.
//!
//! Most accesses move 16 bytes, so a 16-byte chunk has one cell until a narrower access splits it.

use super::clocks::{Actor, Stamp, View};
use super::lanes::first;
use crate::fault::{Fault, Result, fault};

#[derive(Clone, Copy, Default)]
struct Cell {
    write: Stamp,
    /// The two latest readers. Two are enough for one to differ from any warp that writes next.
    reads: [Stamp; 2],
}

impl Cell {
    #[inline(always)]
    fn add_reader(&mut self, stamp: Stamp) {
        let latest = self.reads[0];
        self.reads[0] = stamp;
        if latest.row() != stamp.row() || stamp.is(Actor::Wgmma) && latest.lanes != stamp.lanes {
            self.reads[1] = latest;
        } else if latest.epoch == stamp.epoch {
            self.reads[0].lanes |= latest.lanes;
        }
    }
}

#[derive(Clone, Copy)]
struct Chunk {
    first_cell: u32,
    /// Each cell covers `1 << grain` bytes.
    grain: u8,
    /// How many cells from `first_cell` on are this chunk's.
    room: u8,
}

/// Coarser than any access, so that the first one splits it.
const UNTOUCHED: Chunk = Chunk { first_cell: 0, grain: 5, room: 0 };

pub struct Shadow {
    chunks: Vec<Chunk>,
    cells: Vec<Cell>,
}

#[cold]
fn race(view: &View, now: &str, offset: usize, earlier: Stamp, pending: u32, then: &str) -> Fault {
    let who = view.describe(earlier, first(pending));
    let mut fault = fault!(LaunchFailed, "race: this {now} shared byte {offset}, which {who} {then}");
    fault.earlier_step = Some(earlier.step());
    fault
}

impl Shadow {
    pub fn new(bytes: usize) -> Self {
        Self { chunks: vec![UNTOUCHED; bytes.div_ceil(16)], cells: Vec::new() }
    }

    pub fn reset(&mut self) {
        if !self.cells.is_empty() {
            self.chunks.fill(UNTOUCHED);
            self.cells.clear();
        }
    }

    #[inline(never)]
    fn split(&mut self, index: usize, grain: u8) {
        let old = self.chunks[index];
        let count = 16 >> grain;
        let mut new = Chunk { grain, ..old };
        if old.room < count {
            new = Chunk { first_cell: self.cells.len() as u32, grain, room: count };
            self.cells.resize(self.cells.len() + count as usize, Cell::default());
        }
        if old.room != 0 {
            // Backwards, as the two runs may start at the same cell.
            for cell in (0..count as usize).rev() {
                let parent = old.first_cell as usize + (cell >> (old.grain - grain));
                self.cells[new.first_cell as usize + cell] = self.cells[parent];
            }
        }
        self.chunks[index] = new;
    }

    /// The cells of an aligned access of 1, 2, 4, 8 or 16 bytes.
    #[inline(always)]
    fn cells(&mut self, offset: usize, bytes: usize) -> &mut [Cell] {
        let grain = bytes.trailing_zeros() as u8;
        if self.chunks[offset / 16].grain > grain {
            self.split(offset / 16, grain);
        }
        let chunk = self.chunks[offset / 16];
        &mut self.cells[chunk.first_cell as usize + ((offset % 16) >> chunk.grain)..][..bytes >> chunk.grain]
    }

    /// The one cell of an access, if its chunk already has that grain.
    #[inline(always)]
    fn only_cell(&mut self, offset: usize, bytes: usize) -> Option<&mut Cell> {
        let (chunk, grain) = (*self.chunks.get(offset / 16)?, bytes.trailing_zeros());
        let index = chunk.first_cell as usize + ((offset % 16) >> grain);
        if u32::from(chunk.grain) == grain { self.cells.get_mut(index) } else { None }
    }

    /// Checks and records a read that `lanes` of the viewing warp ask for.
    #[inline(always)]
    pub fn read(&mut self, view: &View, offset: usize, bytes: usize, lanes: u32, stamp: Stamp) -> Result<()> {
        if let Some(cell) = self.only_cell(offset, bytes)
            && cell.write.lanes != 0
            && view.knows(cell.write)
            && (!stamp.is(Actor::Wgmma) || view.is_fenced(cell.write))
        {
            cell.add_reader(stamp);
            return Ok(());
        }
        self.read_slowly(view, offset, bytes, lanes, stamp)
    }

    #[inline(never)]
    fn read_slowly(
        &mut self,
        view: &View,
        offset: usize,
        bytes: usize,
        lanes: u32,
        stamp: Stamp,
    ) -> Result<()> {
        for cell in self.cells(offset, bytes) {
            let write = cell.write;
            if write.lanes == 0 {
                return Err(fault!(LaunchFailed, "read of shared byte {offset}, which nothing wrote"));
            }
            // Lanes that share a write stamp wrote the same bytes, so any one of them will do.
            if view.unordered(write, 0) == write.lanes {
                let own = write.lanes & !view.unordered(write, lanes);
                if own == 0 || lanes & !own != 0 {
                    return Err(race(view, "reads", offset, write, write.lanes, "writes")
                        .in_lane(first(lanes & !own)));
                }
            }
            if stamp.is(Actor::Wgmma) && !view.is_fenced(write) {
                let mut fault = fault!(
                    LaunchFailed,
                    "wgmma reads shared byte {offset} with no proxy fence after its write"
                );
                fault.earlier_step = Some(write.step());
                return Err(fault);
            }
            cell.add_reader(stamp);
        }
        Ok(())
    }

    /// Checks and records a write. One that changes no byte does not race with the write before it.
    #[inline(always)]
    pub fn write(
        &mut self,
        view: &View,
        (offset, bytes): (usize, usize),
        lanes: u32,
        stamp: Stamp,
        unchanged: impl Fn() -> bool,
    ) -> Result<()> {
        if let Some(cell) = self.only_cell(offset, bytes)
            && !stamp.is(Actor::Atomic)
            && view.plainly_follows(cell.write, lanes)
            && view.plainly_follows(cell.reads[0], lanes)
            && view.plainly_follows(cell.reads[1], lanes)
        {
            *cell = Cell { write: stamp, reads: Default::default() };
            return Ok(());
        }
        self.write_slowly(view, (offset, bytes), lanes, stamp, unchanged())
    }

    #[inline(never)]
    fn write_slowly(
        &mut self,
        view: &View,
        (offset, bytes): (usize, usize),
        lanes: u32,
        stamp: Stamp,
        unchanged: bool,
    ) -> Result<()> {
        for cell in self.cells(offset, bytes) {
            let write = cell.write;
            let mut stamp = stamp;
            if write.lanes == 0 && stamp.is(Actor::Atomic) {
                return Err(fault!(LaunchFailed, "atomic on shared byte {offset}, which nothing wrote"));
            }
            let pending = if write.lanes == 0 { 0 } else { view.unordered(write, lanes) };
            if pending != 0 && !(write.is(Actor::Atomic) && stamp.is(Actor::Atomic)) {
                if !unchanged {
                    return Err(race(view, "writes", offset, write, pending, "writes"));
                } else if (write.row(), write.epoch) == (stamp.row(), stamp.epoch) {
                    stamp.lanes |= write.lanes;
                }
            }
            for read in cell.reads.into_iter().filter(|read| read.lanes != 0) {
                let pending = view.unordered(read, lanes);
                if pending != 0 {
                    return Err(race(view, "writes", offset, read, pending, "reads"));
                }
            }
            *cell = Cell { write: stamp, reads: Default::default() };
        }
        if bytes == 16 && self.chunks[offset / 16].grain < 4 {
            self.chunks[offset / 16].grain = 4;
        }
        Ok(())
    }
}
