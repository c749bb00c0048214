//! Instructions by which the lanes of a warp exchange values. They order no memory.

use super::integer::exact;
use crate::fault::{Result, ensure, fault};
use crate::machine::Warp;
use crate::machine::lanes::{ALL, Flow, Lanes, Slot, each, first, has, step, vector_step};
use crate::ptx::decoder::{Decoder, Register};
use crate::ptx::syntax::{Type, U32};

/// Whether every live lane that the active lanes name in their member masks is here.
#[inline(always)]
pub fn members_present(warp: &Warp, members: Slot, mask: u32) -> Result<bool> {
    let members = warp.get(members);
    let left_out = mask & !Lanes(*members).mask();
    if left_out != 0 {
        return Err(
            fault!(IllegalInstruction, "the lane is not in its own member mask").in_lane(first(left_out))
        );
    }
    Ok(mask == warp.live || each(mask).all(|lane| members[lane] & warp.live & !mask == 0))
}

/// Whether every lane is here, for an `.aligned` instruction that needs all 32.
#[inline(always)]
pub fn warp_present(warp: &Warp, mask: u32) -> Result<bool> {
    ensure!(
        warp.live == ALL,
        IllegalInstruction,
        "this needs a whole warp, but only lanes {:#x} are live",
        warp.live
    );
    Ok(mask == ALL)
}

/// What a lane gets from one that takes no part: a NaN, as the hardware promises nothing.
const UNDEFINED: u32 = 0x7fd5_7fd5;

pub fn shuffle(decoder: &mut Decoder) -> Result<()> {
    decoder.require(&["sync", "b32"])?;
    let mode = decoder.choose(&["up", "down", "bfly", "idx"])?;
    let (up, down, butterfly) = (mode == "up", mode == "down", mode == "bfly");
    let (result, in_range) = decoder.destination_pair()?;
    let inputs = [decoder.source(U32)?, decoder.source(U32)?, decoder.source(U32)?, decoder.source(U32)?];
    let run = vector_step(
        #[inline(always)]
        move |warp, _, slots, mask| {
            if !members_present(warp, slots[5], mask)? {
                return Ok(Flow::Wait);
            }
            let [values, b, c, members] = [2, 3, 4, 5].map(|at| warp.get(slots[at]));
            let (mut sources, mut valid) = (Lanes::default(), Lanes::default());
            for lane in 0..32 {
                let (own, b, segment) = (lane as i32, b[lane] as i32 & 31, c[lane] as i32 >> 8 & 31);
                let bound = own & segment | c[lane] as i32 & 31 & !segment;
                let source = if up {
                    own - b
                } else if down {
                    own + b
                } else if butterfly {
                    own ^ b
                } else {
                    own & segment | b & !segment
                };
                let inside = if up { source >= bound } else { source <= bound };
                (sources.0[lane], valid.0[lane]) =
                    (if inside { source } else { own } as u32 & 31, u32::from(inside).wrapping_neg());
            }
            let fetched = Lanes::from_fn(|lane| values[sources.0[lane] as usize % 32]);
            let present = |lane: usize| (members[lane] & mask) >> (sources.0[lane] % 32) & 1 == 1;
            let results = Lanes::from_fn(|lane| if present(lane) { fetched.0[lane] } else { UNDEFINED });
            warp.set(slots[0], results, mask);
            warp.set(slots[1], valid, mask);
            Ok(Flow::Next)
        },
    );
    decoder.emit(run, &[result.low, in_range.unwrap_or(Register::SINK).low], &inputs.map(|input| input.low));
    Ok(())
}

/// Emits `d = f(values, members)`, computed once for each distinct member mask.
fn collective(
    decoder: &mut Decoder,
    ty: Type,
    f: impl Fn(&[u32; 32], u32) -> u32 + Send + Sync + 'static,
) -> Result<()> {
    let (result, value, members) = (decoder.destination()?, decoder.source(ty)?, decoder.source(U32)?);
    let run = step(move |warp, _, slots, mask| {
        if !members_present(warp, slots[2], mask)? {
            return Ok(Flow::Wait);
        }
        let (values, members) = (*warp.get(slots[1]), *warp.get(slots[2]));
        let mut left = mask;
        while left != 0 {
            let group = members[first(left)] & mask;
            warp.set(slots[0], Lanes([f(&values, group); 32]), group);
            left &= !group;
        }
        Ok(Flow::Next)
    });
    decoder.emit(run, &[result.low], &[value.low, members.low]);
    Ok(())
}

pub fn vote(decoder: &mut Decoder) -> Result<()> {
    let mode = decoder.choose(&["all", "any", "uni", "ballot"])?;
    decoder.require(&["sync", if mode == "ballot" { "b32" } else { "pred" }])?;
    let outcome: fn(u32, u32) -> u32 = match mode {
        "all" => |yes, group| u32::from(yes == group).wrapping_neg(),
        "any" => |yes, _| u32::from(yes != 0).wrapping_neg(),
        "uni" => |yes, group| u32::from(yes == 0 || yes == group).wrapping_neg(),
        _ => |yes, _| yes,
    };
    collective(decoder, Type::Pred, move |votes, group| outcome(Lanes(*votes).mask() & group, group))
}

pub fn reduce(decoder: &mut Decoder) -> Result<()> {
    decoder.needs(80)?;
    decoder.require(&["sync"])?;
    let combine: fn(i128, i128) -> i128 = match decoder.choose(&["add", "min", "max", "and", "or", "xor"])? {
        "add" => |a, b| a + b,
        "min" => i128::min,
        "max" => i128::max,
        "and" => |a, b| a & b,
        "or" => |a, b| a | b,
        _ => |a, b| a ^ b,
    };
    let ty = if decoder.choose(&["u32", "b32", "s32"])? == "s32" { Type::Signed(32) } else { U32 };
    collective(decoder, ty, move |values, group| {
        each(group).map(|lane| exact(values[lane].into(), ty)).reduce(combine).unwrap_or(0) as u32
    })
}

pub fn matching(decoder: &mut Decoder) -> Result<()> {
    decoder.needs(70)?;
    decoder.require(&["any", "sync", "b32"])?;
    let (result, value, members) = (decoder.destination()?, decoder.source(U32)?, decoder.source(U32)?);
    let run = step(|warp, _, slots, mask| {
        if !members_present(warp, slots[2], mask)? {
            return Ok(Flow::Wait);
        }
        let (values, members) = (warp.get(slots[1]), warp.get(slots[2]));
        let equals =
            |lane: usize| Lanes::from_fn(|other| if values[other] == values[lane] { ALL } else { 0 }).mask();
        warp.set(slots[0], Lanes::from_fn(|lane| equals(lane) & members[lane] & mask), mask);
        Ok(Flow::Next)
    });
    decoder.emit(run, &[result.low], &[value.low, members.low]);
    Ok(())
}

pub fn elect(decoder: &mut Decoder) -> Result<()> {
    decoder.needs(90)?;
    decoder.require(&["sync"])?;
    let ((leader, elected), members) = (decoder.destination_pair()?, decoder.source(U32)?);
    let run = step(|warp, _, slots, mask| {
        if !members_present(warp, slots[2], mask)? {
            return Ok(Flow::Wait);
        }
        let leaders = Lanes(warp.get(slots[2]).map(|members| first(members & mask) as u32));
        warp.set(slots[0], leaders, mask);
        warp.set(
            slots[1],
            Lanes::from_fn(|lane| if has(1 << leaders.0[lane], lane) { ALL } else { 0 }),
            mask,
        );
        Ok(Flow::Next)
    });
    decoder.emit(run, &[leader.low, elected.unwrap_or(Register::SINK).low], &[members.low]);
    Ok(())
}

pub fn active_mask(decoder: &mut Decoder) -> Result<()> {
    decoder.require(&["b32"])?;
    let result = decoder.destination()?;
    let run = step(|warp, _, slots, mask| {
        warp.set(slots[0], Lanes([mask; 32]), mask);
        Ok(Flow::Next)
    });
    decoder.emit(run, &[result.low], &[]);
    Ok(())
}
