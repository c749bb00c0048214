//! `atom` and `red`.

use std::sync::{Mutex, PoisonError};

use super::integer::exact;
use super::movement::SCOPES;
use crate::fault::Result;
use crate::machine::clocks::Actor;
use crate::machine::lanes::{Flow, Value, each, flush, has, step};
use crate::ptx::decoder::{Decoder, Register, unsupported};
use crate::ptx::syntax::Type;

/// Launches on different host threads may share a counter.
static ATOMICITY: Mutex<()> = Mutex::new(());

fn updated(operation: &str, ty: Type, shared: bool, [old, b, c]: [u64; 3]) -> u64 {
    // Only the global form of the f32 addition flushes subnormals.
    let clean = |bits: u64| if shared { bits as u32 } else { flush(bits as u32) };
    let (old_number, b_number) = (exact(old, ty), exact(b, ty));
    match (operation, ty) {
        ("add", Type::F32) => clean((f32::from_bits(clean(old)) + f32::from_bits(clean(b))).words()).into(),
        ("add", Type::F64) => (f64::from_bits(old) + f64::from_bits(b)).to_bits(),
        ("add", _) => old.wrapping_add(b),
        ("and", _) => old & b,
        ("or", _) => old | b,
        ("xor", _) => old ^ b,
        ("min", _) => old_number.min(b_number) as u64,
        ("max", _) => old_number.max(b_number) as u64,
        ("inc", _) => {
            if old_number >= b_number {
                0
            } else {
                old + 1
            }
        }
        ("dec", _) => {
            if old == 0 || old_number > b_number {
                b
            } else {
                old - 1
            }
        }
        ("cas", _) => {
            if old_number == b_number {
                c
            } else {
                old
            }
        }
        _ => b,
    }
}

pub fn decode(decoder: &mut Decoder, returns: bool) -> Result<()> {
    const OPERATIONS: [&str; 10] = ["add", "and", "or", "xor", "min", "max", "inc", "dec", "cas", "exch"];
    decoder.flag_from(70, &["relaxed", "acquire", "release", "acq_rel"])?;
    decoder.one_of(SCOPES);
    decoder.cache_policy()?;
    let operation = decoder.modifier(|name| OPERATIONS.into_iter().find(|&known| known == name));
    let (operation, space, ty) = (operation.ok_or_else(unsupported)?, decoder.space(), decoder.ty()?);
    if !(ty.is_integer() && ty.bits() >= 32 || operation == "add" && matches!(ty, Type::F32 | Type::F64)) {
        return Err(unsupported());
    }
    let result = if returns { decoder.destination()? } else { Register::SINK };
    let (address, base) = decoder.address(space)?;
    let b = decoder.source(ty)?;
    let c = if operation == "cas" { decoder.source(ty)? } else { Register::ZERO };
    let bytes = ty.bits() as usize / 8;
    let run = step(move |warp, block, slots, mask| {
        let places = block.locate(warp, address, &slots[2..], bytes, mask)?;
        let _only_one = ATOMICITY.lock().unwrap_or_else(PoisonError::into_inner);
        for lane in each(mask) {
            let mut old = [0; 8];
            // SAFETY: `locate` checked that the lane can reach this many bytes, at most eight.
            unsafe { places.at::<u8>(lane).copy_to(old.as_mut_ptr(), bytes) };
            let inputs =
                [u64::from_le_bytes(old), warp.wide(&slots[4..], lane), warp.wide(&slots[6..], lane)];
            let new = updated(operation, ty, has(places.shared, lane), inputs);
            let who = (Actor::Atomic, 1 << lane);
            if bytes == 4 {
                block.store(warp, &places, who, |_| new as u32)?
            } else {
                block.store(warp, &places, who, |_| new)?
            }
            warp.set_wide(slots, lane, inputs[0]);
        }
        // A lane that spins on a lock must let its holder run.
        Ok(Flow::Yield)
    });
    decoder.emit(run, &result.slots(), &[base.slots(), b.slots(), c.slots()].concat());
    Ok(())
}
