//! Comparisons.

use super::float::flushed;
use super::integer::extend;
use super::minifloat::{Bf16, F16, Minifloat};
use crate::fault::Result;
use crate::machine::lanes::{Step, Value, map1, map2};
use crate::ptx::decoder::{Decoder, Register, unsupported};
use crate::ptx::syntax::Type;

const LESS: u32 = 1;
const EQUAL: u32 = 2;
const GREATER: u32 = 4;
const UNORDERED: u32 = 8;

/// The orderings under which a comparison holds.
fn orderings(name: &str) -> Option<u32> {
    Some(match name {
        "eq" => EQUAL,
        "ne" => LESS | GREATER,
        "lt" | "lo" => LESS,
        "le" | "ls" => LESS | EQUAL,
        "gt" | "hi" => GREATER,
        "ge" | "hs" => GREATER | EQUAL,
        "num" => LESS | EQUAL | GREATER,
        "nan" => UNORDERED,
        _ => orderings(name.strip_suffix('u')?)? | UNORDERED,
    })
}

fn comparison<T: Value + PartialOrd>(holds: u32) -> Step {
    let [less, equal, greater, unordered] =
        [LESS, EQUAL, GREATER, UNORDERED].map(|bit| u32::from(holds & bit != 0).wrapping_neg());
    map2(move |a: T, b: T| {
        let when = |condition: bool, result: u32| u32::from(condition).wrapping_neg() & (result ^ unordered);
        unordered ^ (when(a < b, less) | when(a == b, equal) | when(a > b, greater))
    })
}

pub fn decode(decoder: &mut Decoder, opcode: &str) -> Result<()> {
    let holds = decoder.modifier(orderings).ok_or_else(unsupported)?;
    let combine = decoder.one_of(&["and", "or", "xor"]);
    let truth = match (opcode, if opcode == "set" { decoder.ty()? } else { Type::Pred }) {
        (_, Type::F32) => Some(1f32.to_bits()),
        ("setp", _) | (_, Type::Signed(32) | Type::Unsigned(32)) => None,
        _ => return Err(unsupported()),
    };
    let ty = decoder.ty()?;
    let ftz = ty == Type::F32 && decoder.flag("ftz");
    let (result, complement) = decoder.destination_pair()?;
    let mut inputs = [decoder.source(ty)?, decoder.source(ty)?];
    for input in &mut inputs {
        *input = match ty {
            Type::F16 => decoder.derive(map1(F16::widen), &[*input]),
            Type::Bf16 => decoder.needs(90).map(|()| decoder.derive(map1(Bf16::widen), &[*input]))?,
            Type::F32 => flushed(decoder, *input, ftz),
            _ => extend(decoder, *input, ty),
        };
    }
    let run = match ty {
        Type::Signed(64) => comparison::<i64>(holds),
        Type::Unsigned(64) => comparison::<u64>(holds),
        Type::Signed(_) => comparison::<i32>(holds),
        Type::Unsigned(_) => comparison::<u32>(holds),
        Type::F16 | Type::Bf16 | Type::F32 => comparison::<f32>(holds),
        Type::F64 => comparison::<f64>(holds),
        _ => return Err(unsupported()),
    };
    if combine.is_none() && complement.is_none() && truth.is_none() {
        decoder.compute(run, result, &inputs);
        return Ok(());
    }
    let outcome = decoder.derive(run, &inputs);
    let other = if combine.is_some() { decoder.source(Type::Pred)? } else { Register::ZERO };
    // A copy, as the first result may overwrite it.
    let other = decoder.derive(map1(|a: u32| a), &[other]);
    let (and, xor, truth) = (combine == Some("and"), combine == Some("xor"), truth.unwrap_or(u32::MAX));
    for (target, invert) in [(result, 0)].into_iter().chain(complement.map(|target| (target, u32::MAX))) {
        let run = map2(move |outcome: u32, other: u32| {
            let outcome = outcome ^ invert;
            truth
                & if and {
                    outcome & other
                } else if xor {
                    outcome ^ other
                } else {
                    outcome | other
                }
        });
        decoder.compute(run, target, &[outcome, other]);
    }
    Ok(())
}
