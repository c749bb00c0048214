//! Barriers, fences and hints to the scheduler.

use super::movement::SCOPES;
use super::warp::members_present;
use crate::fault::{Result, ensure, fault};
use crate::machine::barrier::{Arrival, Votes};
use crate::machine::lanes::{Flow, Lanes, first, step};
use crate::ptx::decoder::{Decoder, Register};
use crate::ptx::syntax::{Type, U32};

fn warp_barrier(decoder: &mut Decoder) -> Result<()> {
    decoder.require(&["sync"])?;
    let members = decoder.source(U32)?;
    let run = step(|warp, block, slots, mask| {
        if !members_present(warp, slots[0], mask)? {
            return Ok(Flow::Wait);
        }
        block.clocks.synchronise_warp(warp.index, mask);
        Ok(Flow::Next)
    });
    decoder.emit(run, &[], &[members.low]);
    Ok(())
}

/// Two steps, an arrival and a wait, so that a step which waits has changed nothing.
pub fn barrier(decoder: &mut Decoder) -> Result<()> {
    if decoder.flag("warp") {
        return warp_barrier(decoder);
    }
    decoder.flag("cta");
    decoder.flag("aligned");
    let kind = decoder.choose(&["sync", "arrive", "red"])?;
    let (waits, reduces) = (kind != "arrive", kind == "red");
    let reduction = if reduces { decoder.choose(&["popc", "and", "or"])? } else { "or" };
    if reduces {
        decoder.require(&[if reduction == "popc" { "u32" } else { "pred" }])?;
    }
    let outcome: fn(Votes) -> u32 = match reduction {
        "popc" => |votes| votes.yes,
        "and" => |votes| u32::from(votes.no == 0).wrapping_neg(),
        _ => |votes| u32::from(votes.yes != 0).wrapping_neg(),
    };
    let result = if reduces { decoder.destination()? } else { Register::SINK };
    let id = decoder.source(U32)?;
    let counted = decoder.operands_left() > usize::from(reduces);
    ensure!(counted || waits, InvalidPtx, "bar.arrive needs a thread count");
    let threads = if counted { decoder.source(U32)? } else { Register::ZERO };
    let vote = if reduces { decoder.source(Type::Pred)? } else { Register::ZERO };
    let arrive = step(move |warp, block, slots, mask| {
        if mask != warp.live {
            return Ok(Flow::Wait);
        }
        let barrier = warp.uniform(slots[0], mask);
        let yes = (Lanes(*warp.get(slots[2])).mask() & mask).count_ones();
        let arrival = Arrival {
            barrier: barrier
                .ok_or_else(|| fault!(IllegalInstruction, "the lanes name different barriers"))?,
            threads: counted.then(|| warp.get(slots[1])[first(mask)]),
            waits,
            votes: Votes { yes, no: mask.count_ones() - yes },
        };
        block.barriers.arrive(&mut block.clocks, warp.index, mask, arrival)?;
        Ok(Flow::Next)
    });
    decoder.emit(arrive, &[], &[id.low, threads.low, vote.low]);
    if waits {
        let wait = step(move |warp, block, slots, mask| {
            let Some(votes) = block.barriers.passed(warp.index) else { return Ok(Flow::Wait) };
            warp.set(slots[0], Lanes([outcome(votes); 32]), mask);
            Ok(Flow::Next)
        });
        decoder.emit(wait, &[result.low], &[]);
    }
    Ok(())
}

/// Memory here is sequentially consistent, so only a proxy fence takes a step.
pub fn fence(decoder: &mut Decoder, opcode: &str) -> Result<()> {
    if opcode == "membar" {
        return decoder.choose(&["cta", "gl", "sys"]).map(drop);
    } else if decoder.flag_from(90, &["mbarrier_init"])? {
        return decoder.require(&["release", "cluster"]);
    } else if !decoder.flag_from(90, &["proxy"])? {
        decoder.needs(70)?;
        decoder.one_of(&["sc", "acq_rel", "acquire", "release"]);
        return decoder.choose(SCOPES).map(drop);
    }
    decoder.require(&["async"])?;
    if decoder.one_of(&["global", "shared::cta", "shared::cluster"]) != Some("global") {
        let run = step(|warp, block, _, mask| {
            block.clocks.fence_proxy(warp.index, mask);
            Ok(Flow::Next)
        });
        decoder.emit(run, &[], &[]);
    }
    Ok(())
}

pub fn schedule(decoder: &mut Decoder, opcode: &str) -> Result<()> {
    match opcode {
        "griddepcontrol" => {
            decoder.needs(90)?;
            if decoder.choose(&["wait", "launch_dependents"])? == "wait" {
                let run = step(|warp, _, _, mask| {
                    warp.early &= !mask;
                    Ok(Flow::Next)
                });
                decoder.emit(run, &[], &[]);
            }
            Ok(())
        }
        "setmaxnreg" => {
            decoder.needs(90)?;
            ensure!(decoder.target().exact, InvalidPtx, "this instruction needs a target such as sm_90a");
            decoder.choose(&["inc", "dec"])?;
            decoder.require(&["sync", "aligned", "u32"])?;
            let count = decoder.literal()?;
            ensure!(
                (24..=256).contains(&count) && count % 8 == 0,
                InvalidPtx,
                "a warp cannot have {count} registers"
            );
            Ok(())
        }
        _ => {
            decoder.needs(70)?;
            decoder.require(&["u32"])?;
            decoder.source(U32)?;
            decoder.emit(step(|_, _, _, _| Ok(Flow::Yield)), &[], &[]);
            Ok(())
        }
    }
}
