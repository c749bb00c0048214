//! Turns a warp's addresses into host pointers, checking bounds, alignment and races.

use super::clocks::Actor;
use super::lanes::{Lanes, Slot, each, first, has};
use super::{Block, SHARED_START, Warp};
use crate::fault::{Result, ensure, fault};

/// A state space. The discriminant is the top byte of its generic addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Global = 0,
    Shared = 1,
    Local = 2,
    Parameter = 3,
    Generic,
}

pub const WINDOW_SHIFT: u32 = 56;

impl Space {
    pub fn window(self) -> u64 {
        (self as u64) << WINDOW_SHIFT
    }
}

/// The constant part of an address operand. Its base register takes two slots.
#[derive(Clone, Copy)]
pub struct Address {
    pub space: Space,
    pub offset: u64,
}

/// Where each active lane's bytes are. The pointers are valid until the step ends.
pub struct Places {
    pub pointers: [u64; 32],
    /// The lanes that point into shared memory, and into the read-only parameters.
    pub shared: u32,
    pub read_only: u32,
}

impl Places {
    #[inline(always)]
    pub fn at<T>(&self, lane: usize) -> *mut T {
        self.pointers[lane] as *mut T
    }
}

/// The lowest and highest of the active lanes' values, and all their bits.
#[inline(always)]
fn spread(values: &[u32; 32], mask: u32) -> (u32, u32, u32) {
    let (mut lowest, mut highest, mut bits) = (u32::MAX, 0, 0);
    for (lane, &value) in values.iter().enumerate() {
        let active = u32::from(has(mask, lane)).wrapping_neg();
        lowest = lowest.min(value | !active);
        highest = highest.max(value & active);
        bits |= value & active;
    }
    (lowest, highest, bits)
}

impl Block {
    /// Checks that each active lane can reach `bytes` bytes, a power of two, at an address aligned to them.
    #[inline(always)]
    pub fn locate(
        &mut self,
        warp: &mut Warp,
        address: Address,
        base: &[Slot],
        bytes: usize,
        mask: u32,
    ) -> Result<Places> {
        let (low, high) = (warp.get(base[0]), warp.get(base[1]));
        let mut places = Places { pointers: [0; 32], shared: 0, read_only: 0 };
        let mut offsets = [0; 32];
        // The usual case: one look at the span of the whole warp's addresses.
        if address.space == Space::Shared {
            let start = self.shared.as_mut_ptr() as u64;
            for lane in 0..32 {
                offsets[lane] = low[lane].wrapping_add(address.offset as u32).wrapping_sub(SHARED_START);
                places.pointers[lane] = start + u64::from(offsets[lane]);
            }
            let (_, highest, bits) = spread(&offsets, mask);
            if highest as usize + bytes <= self.shared.len() && bits as usize & (bytes - 1) == 0 {
                places.shared = mask;
                return Ok(places);
            }
        } else if matches!(address.space, Space::Global | Space::Generic) {
            let mut tops = [0; 32];
            for lane in 0..32 {
                let pointer =
                    (u64::from(low[lane]) | u64::from(high[lane]) << 32).wrapping_add(address.offset);
                (places.pointers[lane], offsets[lane], tops[lane]) =
                    (pointer, pointer as u32, (pointer >> 32) as u32);
            }
            let ((lowest, highest, bits), (top, highest_top, _)) =
                (spread(&offsets, mask), spread(&tops, mask));
            let (start, span) =
                (u64::from(top) << 32 | u64::from(lowest), u64::from(highest - lowest) + bytes as u64);
            if top == highest_top
                && bits as usize & (bytes - 1) == 0
                && self.global.reaches(self.device, start, span)
            {
                return Ok(places);
            }
        }
        self.locate_each(warp, address, base, bytes, mask)
    }

    #[inline(never)]
    fn locate_each(
        &mut self,
        warp: &mut Warp,
        address: Address,
        base: &[Slot],
        bytes: usize,
        mask: u32,
    ) -> Result<Places> {
        let mut places = Places { pointers: [0; 32], shared: 0, read_only: 0 };
        for lane in each(mask) {
            let (space, pointer) = self.locate_lane(warp, lane, address, base, bytes, bytes)?;
            places.pointers[lane] = pointer as u64;
            places.shared |= u32::from(space == Space::Shared) << lane;
            places.read_only |= u32::from(space == Space::Parameter) << lane;
        }
        Ok(places)
    }

    #[inline]
    pub fn locate_lane(
        &mut self,
        warp: &mut Warp,
        lane: usize,
        address: Address,
        base: &[Slot],
        bytes: usize,
        alignment: usize,
    ) -> Result<(Space, *mut u8)> {
        let at = warp.wide(base, lane).wrapping_add(address.offset);
        let (space, at) = match (address.space, at >> WINDOW_SHIFT) {
            (Space::Generic, window @ 1..=3) => {
                let space = [Space::Shared, Space::Local, Space::Parameter][window as usize - 1];
                (space, at - space.window())
            }
            (Space::Generic, _) => (Space::Global, at),
            (Space::Shared, _) => (Space::Shared, u64::from(at as u32)),
            (space, _) => (space, at),
        };
        if at & (alignment as u64 - 1) != 0 {
            let fault = fault!(
                MisalignedAddress,
                "misaligned access: {space:?} address {at:#x} needs an alignment of {alignment}"
            );
            return Err(fault.in_lane(lane));
        }
        let local_bytes = warp.local.len() / 32;
        let (name, memory, offset) = match space {
            Space::Shared => ("shared", &mut self.shared[..], at.wrapping_sub(SHARED_START.into())),
            Space::Local => ("local", &mut warp.local[lane * local_bytes..][..local_bytes], at),
            Space::Parameter => ("parameter", &mut self.parameters[..], at),
            _ if self.global.reaches(self.device, at, bytes as u64) => return Ok((space, at as *mut u8)),
            _ => return Err(self.global.stray(at, bytes as u64).in_lane(lane)),
        };
        let size = memory.len();
        match memory.get_mut(offset as usize..(offset as usize).saturating_add(bytes)) {
            Some(found) => Ok((space, found.as_mut_ptr())),
            None => {
                let offset = offset as i64;
                Err(fault!(
                    IllegalAddress,
                    "out-of-bounds {name} access of {bytes} bytes at offset {offset} of {size}"
                )
                .in_lane(lane))
            }
        }
    }

    /// The offset in shared memory of one lane's address, which must lie there.
    pub fn locate_shared(
        &mut self,
        warp: &mut Warp,
        lane: usize,
        address: Address,
        base: &[Slot],
        (bytes, alignment): (usize, usize),
    ) -> Result<usize> {
        let (space, pointer) = self.locate_lane(warp, lane, address, base, bytes, alignment)?;
        ensure!(space == Space::Shared, IllegalAddress, "a {space:?} address where a shared one is needed");
        Ok(pointer as usize - self.shared.as_ptr() as usize)
    }

    /// Checks and records the lanes' reads of shared memory.
    #[inline(always)]
    pub fn note_reads(&mut self, warp: &Warp, places: &Places, bytes: usize) -> Result<()> {
        if places.shared == 0 {
            return Ok(());
        }
        let start = self.shared.as_ptr() as u64;
        let offsets = Lanes::from_fn(|lane| places.pointers[lane].wrapping_sub(start) as u32);
        // Neighbouring lanes that read the same address are checked as one.
        let repeats =
            Lanes::from_fn(|lane| u32::from(offsets.0[lane] == offsets.0[(lane + 31) % 32]).wrapping_neg());
        let leaders = places.shared & !(repeats.mask() & places.shared << 1);
        match bytes {
            16 => self.note_groups::<16>(warp, &offsets, places.shared, leaders),
            8 => self.note_groups::<8>(warp, &offsets, places.shared, leaders),
            4 => self.note_groups::<4>(warp, &offsets, places.shared, leaders),
            2 => self.note_groups::<2>(warp, &offsets, places.shared, leaders),
            _ => self.note_groups::<1>(warp, &offsets, places.shared, leaders),
        }
    }

    #[inline(never)]
    fn note_groups<const BYTES: usize>(
        &mut self,
        warp: &Warp,
        offsets: &Lanes,
        mut lanes: u32,
        mut leaders: u32,
    ) -> Result<()> {
        let view = self.clocks.view(warp.index);
        let mut stamp = self.clocks.stamp(Actor::Thread, warp.index, warp.step);
        while leaders != 0 {
            let lane = first(leaders);
            leaders &= leaders - 1;
            stamp.lanes = lanes & !leaders & leaders.wrapping_sub(1);
            lanes ^= stamp.lanes;
            let checked = self.shadow.read(&view, offsets.0[lane] as usize, BYTES, stamp.lanes, stamp);
            checked.map_err(|fault| fault.in_lane(lane))?;
        }
        Ok(())
    }

    /// Stores `value(lane)` for each active lane, checking and recording those that go to shared memory.
    #[inline(never)]
    pub fn store<T: Copy + PartialEq>(
        &mut self,
        warp: &Warp,
        places: &Places,
        (actor, mask): (Actor, u32),
        value: impl Fn(usize) -> T,
    ) -> Result<()> {
        ensure!(places.read_only == 0, IllegalAddress, "a kernel's parameters cannot be written");
        if warp.early & mask & !places.shared != 0 {
            self.refuse_early_stores(warp, places, mask)?;
        }
        let view = self.clocks.view(warp.index);
        let mut stamp = self.clocks.stamp(actor, warp.index, warp.step);
        let start = self.shared.as_ptr() as u64;
        for lane in each(mask) {
            let (pointer, value) = (places.at::<T>(lane), value(lane));
            if has(places.shared, lane) {
                stamp.lanes = 1 << lane;
                // SAFETY: `locate` checked that the lane can reach a `T`, which is plain integers.
                let unchanged = || unsafe { pointer.read_unaligned() } == value;
                let range = ((pointer as u64 - start) as usize, size_of::<T>());
                self.shadow
                    .write(&view, range, stamp.lanes, stamp, unchanged)
                    .map_err(|fault| fault.in_lane(lane))?;
            }
            // SAFETY: as above.
            unsafe { pointer.write_unaligned(value) };
        }
        Ok(())
    }
}
