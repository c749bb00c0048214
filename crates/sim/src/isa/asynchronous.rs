//! `cp.async`, bulk copies and mbarriers. A copy moves its bytes at once; shadow memory keeps anyone from
//! touching them until the copy has been waited for.

use super::movement::prefetch_size;
use crate::fault::{Result, ensure};
use crate::machine::access::{Address, Space};
use crate::machine::clocks::Actor;
use crate::machine::lanes::{ALL, Flow, Lanes, Slot, Step, each, first, map1, step, vector_step};
use crate::machine::overlap::refuse_early;
use crate::machine::{Block, Warp};
use crate::ptx::decoder::{Decoder, Register, unsupported};
use crate::ptx::syntax::{Type, U32, U64};

/// Bulk copies and prefetches move aligned multiples of this.
const BULK_UNIT: usize = 16;

fn copy_step<const BYTES: usize>(to: Address, from: Address) -> Step {
    vector_step(
        #[inline(always)]
        move |warp, block, slots, mask| {
            refuse_early(warp, mask, "a copy from global memory")?;
            let sizes = *warp.get(slots[4]);
            let with_size =
                |size: usize| Lanes(sizes.map(|own| if own == size as u32 { ALL } else { 0 })).mask() & mask;
            let whole = with_size(BYTES);
            let mut data = [[0u8; BYTES]; 32];
            if whole != 0 {
                let sources = block.locate(warp, from, &slots[2..], BYTES, whole)?;
                // SAFETY: `locate` checked that each of these lanes can reach that many bytes.
                each(whole).for_each(|lane| data[lane] = unsafe { sources.at::<[u8; BYTES]>(lane).read() });
            }
            for lane in each(mask & !whole & !with_size(0)) {
                let size = sizes[lane] as usize;
                ensure!(size < BYTES, IllegalInstruction, "a copy of {BYTES} bytes cannot read {size}");
                let (_, source) = block.locate_lane(warp, lane, from, &slots[2..], size, BYTES)?;
                // SAFETY: `locate_lane` checked the source, and `size` is less than the buffer's length.
                unsafe { source.copy_to(data[lane].as_mut_ptr(), size) };
            }
            let places = block.locate(warp, to, slots, BYTES, mask)?;
            block.store(warp, &places, (Actor::Copy, mask), |lane| data[lane])?;
            Ok(Flow::Next)
        },
    )
}

fn start_copy(decoder: &mut Decoder) -> Result<()> {
    let cached = decoder.choose(&["ca", "cg"])? == "ca";
    decoder.choose(&["shared", "shared::cta"])?;
    decoder.require(&["global"])?;
    prefetch_size(decoder)?;
    decoder.cache_policy()?;
    let ((to, destination), (from, source)) =
        (decoder.address(Space::Shared)?, decoder.address(Space::Global)?);
    let bytes = decoder.literal()?;
    let run = match bytes {
        4 if cached => copy_step::<4>(to, from),
        8 if cached => copy_step::<8>(to, from),
        16 => copy_step::<16>(to, from),
        _ => return Err(unsupported()),
    };
    let size = if decoder.at_predicate() {
        let ignored = decoder.source(Type::Pred)?;
        decoder.derive(map1(move |ignored: u32| bytes as u32 & !ignored), &[ignored])
    } else if decoder.has_operand() {
        decoder.source(U32)?
    } else {
        decoder.constant(bytes)
    };
    decoder.emit(run, &[], &[destination.low, destination.high, source.low, source.high, size.low]);
    Ok(())
}

/// Finds the mbarrier at a lane's address, whose initialisation the lane must be ordered after.
fn find_mbarrier(
    warp: &mut Warp,
    block: &mut Block,
    lane: usize,
    address: Address,
    base: &[Slot],
) -> Result<usize> {
    let offset = block.locate_shared(warp, lane, address, base, (8, 8))?;
    let index = block.barriers.find_mbarrier(offset)?;
    let mut stamp = block.clocks.stamp(Actor::Thread, warp.index, warp.step);
    stamp.lanes = 1 << lane;
    block.shadow.read(&block.clocks.view(warp.index), offset, 8, stamp.lanes, stamp)?;
    Ok(index)
}

/// The active lanes in groups that name the same mbarrier: one group, or else one for each lane.
fn groups(warp: &Warp, base: &[Slot], mask: u32) -> impl Iterator<Item = u32> + use<> {
    let together = warp.is_uniform(base, mask);
    each(mask).take(if together { 1 } else { 32 }).map(move |lane| if together { mask } else { 1 << lane })
}

fn bulk_size(warp: &Warp, slot: Slot, lane: usize) -> Result<usize> {
    let bytes = warp.get(slot)[lane] as usize;
    ensure!(
        bytes.is_multiple_of(BULK_UNIT),
        MisalignedAddress,
        "a bulk size of {bytes} is not a multiple of {BULK_UNIT}"
    );
    Ok(bytes)
}

fn bulk_prefetch(decoder: &mut Decoder) -> Result<()> {
    decoder.require(&["L2", "global"])?;
    let ((address, base), size) = (decoder.address(Space::Global)?, decoder.source(U32)?);
    let run = step(move |warp, _, slots, mask| {
        for lane in each(mask) {
            bulk_size(warp, slots[2], lane)?;
            let at = warp.wide(slots, lane).wrapping_add(address.offset) as usize;
            ensure!(at.is_multiple_of(BULK_UNIT), MisalignedAddress, "misaligned bulk prefetch at {at:#x}");
        }
        Ok(Flow::Next)
    });
    decoder.emit(run, &[], &[base.low, base.high, size.low]);
    Ok(())
}

fn bulk_copy(decoder: &mut Decoder) -> Result<()> {
    ensure!(
        decoder.space() == Space::Shared,
        InvalidPtx,
        "only bulk copies into shared memory are supported"
    );
    decoder.require(&["global", "mbarrier::complete_tx::bytes"])?;
    let ((to, destination), (from, source)) =
        (decoder.address(Space::Shared)?, decoder.address(Space::Global)?);
    let (size, (signal, barrier)) = (decoder.source(U32)?, decoder.address(Space::Shared)?);
    let copy_lane = move |warp: &mut Warp, block: &mut Block, slots: &[Slot], lane: usize| {
        refuse_early(warp, 1 << lane, "a copy from global memory")?;
        let bytes = bulk_size(warp, slots[6], lane)?;
        let start = block.locate_shared(warp, lane, to, slots, (bytes, BULK_UNIT))?;
        let (_, source) = block.locate_lane(warp, lane, from, &slots[2..], bytes, BULK_UNIT)?;
        let index = find_mbarrier(warp, block, lane, signal, &slots[4..])?;
        let stamp =
            block.clocks.bulk_stamp(index, block.barriers.mbarriers[index].phases_ever + 1, warp.step);
        let view = block.clocks.view(warp.index);
        for offset in (start..start + bytes).step_by(BULK_UNIT) {
            block.shadow.write(&view, (offset, BULK_UNIT), 1 << lane, stamp, || false)?;
        }
        // SAFETY: both ranges were checked above, and lie in different spaces.
        unsafe { source.copy_to_nonoverlapping(block.shared.as_mut_ptr().add(start), bytes) };
        let mbarrier = &mut block.barriers.mbarriers[index];
        mbarrier.advance(0, -(bytes as i64))
    };
    let run = step(move |warp, block, slots, mask| {
        each(mask)
            .try_for_each(|lane| copy_lane(warp, block, slots, lane).map_err(|fault| fault.in_lane(lane)))?;
        Ok(Flow::Next)
    });
    decoder.emit(run, &[], &[destination.slots(), source.slots(), barrier.slots(), size.slots()].concat());
    Ok(())
}

fn arrive_after_copies(decoder: &mut Decoder) -> Result<()> {
    decoder.require(&["arrive", "b64"])?;
    let (counts, space) = (decoder.flag("noinc"), decoder.space());
    let (address, base) = decoder.address(space)?;
    let run = step(move |warp, block, slots, mask| {
        for lanes in groups(warp, slots, mask) {
            let index = find_mbarrier(warp, block, first(lanes), address, slots)?;
            let mbarrier = &mut block.barriers.mbarriers[index];
            block.clocks.release_copies(warp.index, lanes, &mut mbarrier.gathering);
            each(lanes).try_for_each(|_| mbarrier.advance(counts.into(), 0))?;
        }
        Ok(Flow::Next)
    });
    decoder.emit(run, &[], &base.slots());
    Ok(())
}

pub fn copy(decoder: &mut Decoder) -> Result<()> {
    decoder.needs(80)?;
    decoder.require(&["async"])?;
    if decoder.flag_from(90, &["bulk"])? {
        decoder.cache_policy()?;
        return if decoder.flag("prefetch") { bulk_prefetch(decoder) } else { bulk_copy(decoder) };
    }
    let (commits, keep) = match decoder.one_of(&["mbarrier", "commit_group", "wait_group", "wait_all"]) {
        None => return start_copy(decoder),
        Some("mbarrier") => return arrive_after_copies(decoder),
        Some("commit_group") => (true, None),
        Some("wait_group") => (false, Some(decoder.literal()? as u32)),
        Some(_) => (true, Some(0)),
    };
    let run = step(move |warp, block, _, mask| {
        if commits {
            block.clocks.commit_copies(warp.index, mask);
        }
        if let Some(keep) = keep {
            block.clocks.wait_for_copies(warp.index, mask, keep);
        }
        Ok(Flow::Next)
    });
    decoder.emit(run, &[], &[]);
    Ok(())
}

/// `init` and `inval`, which write the mbarrier's bytes.
fn overwrite(decoder: &mut Decoder, space: Space, initialises: bool) -> Result<()> {
    let (address, base) = decoder.address(space)?;
    let count = if initialises { decoder.source(U32)? } else { Register::ZERO };
    let run = step(move |warp, block, slots, mask| {
        for lane in each(mask) {
            let offset = block.locate_shared(warp, lane, address, slots, (8, 8))?;
            let mut stamp = block.clocks.stamp(Actor::Thread, warp.index, warp.step);
            stamp.lanes = 1 << lane;
            block.shadow.write(&block.clocks.view(warp.index), (offset, 8), stamp.lanes, stamp, || false)?;
            if initialises {
                block.barriers.init_mbarrier(&block.clocks, offset, warp.get(slots[2])[lane])?;
            } else {
                let index = block.barriers.find_mbarrier(offset)?;
                block.barriers.mbarriers[index].invalidate();
            }
        }
        Ok(Flow::Next)
    });
    decoder.emit(run, &[], &[base.low, base.high, count.low]);
    Ok(())
}

/// An arrival's token is the number of its phase.
fn arrive(decoder: &mut Decoder, space: Space, arrives: bool) -> Result<()> {
    let expects = !arrives || decoder.flag("expect_tx");
    let token = if arrives { decoder.destination()? } else { Register::SINK };
    let (address, base) = decoder.address(space)?;
    let amount = if expects || decoder.has_operand() {
        decoder.needs(90).and_then(|()| decoder.source(U32))?
    } else {
        decoder.constant(1)
    };
    let run = step(move |warp, block, slots, mask| {
        for lanes in groups(warp, &slots[2..], mask) {
            let index = find_mbarrier(warp, block, first(lanes), address, &slots[2..])?;
            let mbarrier = &mut block.barriers.mbarriers[index];
            block.clocks.release(warp.index, if arrives { lanes } else { 0 }, &mut mbarrier.gathering);
            for lane in each(lanes) {
                let (amount, phase) = (warp.get(slots[4])[lane], mbarrier.phase);
                if expects {
                    mbarrier.advance(arrives.into(), amount.into())?
                } else {
                    mbarrier.advance(amount, 0)?
                }
                warp.set_wide(slots, lane, phase.into());
            }
        }
        Ok(Flow::Next)
    });
    decoder.emit(run, &token.slots(), &[base.low, base.high, amount.low]);
    Ok(())
}

/// `try_wait` may block, and here does until the phase ends, so that a deadlock shows as one.
fn wait(decoder: &mut Decoder, space: Space, blocks: bool) -> Result<()> {
    decoder.flag("parity");
    let (result, (address, base), phase) =
        (decoder.destination()?, decoder.address(space)?, decoder.source(U64)?);
    if blocks && decoder.has_operand() {
        decoder.source(U32)?;
    }
    let run = step(move |warp, block, slots, mask| {
        let mut passed = 0;
        for lanes in groups(warp, &slots[1..], mask) {
            let index = find_mbarrier(warp, block, first(lanes), address, &slots[1..])?;
            let mbarrier = &block.barriers.mbarriers[index];
            let ended = Lanes(warp.get(slots[3]).map(|phase| ((phase ^ mbarrier.phase) & 1).wrapping_neg()))
                .mask()
                & lanes;
            if ended != 0 {
                block.clocks.acquire(warp.index, &mbarrier.completed);
            }
            passed |= ended;
        }
        if passed == 0 && blocks {
            return Ok(Flow::Wait);
        }
        warp.set(slots[0], Lanes::from_fn(|lane| (passed >> lane & 1).wrapping_neg()), mask);
        Ok(if passed == mask { Flow::Next } else { Flow::Yield })
    });
    decoder.emit(run, &[result.low], &[base.low, base.high, phase.low]);
    Ok(())
}

pub fn mbarrier(decoder: &mut Decoder) -> Result<()> {
    decoder.needs(80)?;
    decoder.require(&["b64"])?;
    decoder.one_of(&["cta", "cluster"]);
    let space = decoder.space();
    let operation = decoder.choose(&["init", "inval", "arrive", "expect_tx", "test_wait", "try_wait"])?;
    match operation {
        "init" | "inval" => overwrite(decoder, space, operation == "init"),
        "arrive" | "expect_tx" => {
            decoder.flag(if operation == "arrive" { "release" } else { "relaxed" });
            arrive(decoder, space, operation == "arrive")
        }
        _ => {
            decoder.needs(if operation == "try_wait" { 90 } else { 80 })?;
            decoder.flag("acquire");
            wait(decoder, space, operation == "try_wait")
        }
    }
}
