//! Integer arithmetic. Narrow types use the 32-bit steps, on extended inputs where the upper bits matter.

use crate::fault::Result;
use crate::machine::lanes::{Step, map1, map2, map3, scalar};
use crate::ptx::decoder::{Decoder, Register, unsupported};
use crate::ptx::syntax::{Type, U32, U64};

/// Fills the upper bits of a value narrower than 32 bits.
pub fn extend(decoder: &mut Decoder, value: Register, ty: Type) -> Register {
    match ty.bits() {
        64 => value,
        32 => value.lower(),
        bits => decoder.derive(extension(bits, ty.is_signed()), &[value]).lower(),
    }
}

pub fn extension(bits: u32, signed: bool) -> Step {
    let spare = 32 - bits;
    if signed { map1(move |a: i32| a << spare >> spare) } else { map1(move |a: u32| a << spare >> spare) }
}

pub fn extended_source(decoder: &mut Decoder, ty: Type) -> Result<Register> {
    let value = decoder.source(ty)?;
    Ok(extend(decoder, value, ty))
}

/// The number that a register's bits stand for.
pub fn exact(bits: u64, ty: Type) -> i128 {
    let spare = 64 - ty.bits();
    if ty.is_signed() { ((bits << spare) as i64 >> spare).into() } else { (bits << spare >> spare).into() }
}

fn exactly(ty: Type, f: fn(i128, i128) -> i128) -> Step {
    scalar(move |a, b, _| f(exact(a, ty), exact(b, ty)) as u64)
}

fn multiply(decoder: &mut Decoder, opcode: &str, ty: Type) -> Result<()> {
    let (bits, signed) = (ty.bits(), ty.is_signed());
    let part = decoder.choose(&["lo", "hi", "wide"])?;
    let result = decoder.destination()?;
    let factor = match (opcode, part) {
        ("mul24" | "mad24", "lo") if bits == 32 => {
            if signed {
                Type::Signed(24)
            } else {
                Type::Unsigned(24)
            }
        }
        ("mul24" | "mad24", _) => return Err(unsupported()),
        (_, "lo") if bits < 32 => U32,
        _ => ty,
    };
    let (a, b) = (extended_source(decoder, factor)?, extended_source(decoder, factor)?);
    let c = if opcode.starts_with("mad") { decoder.source(U64)? } else { Register::ZERO };
    let run = match (part, bits, signed) {
        ("lo", 64, _) => map3(|a: u64, b: u64, c: u64| a.wrapping_mul(b).wrapping_add(c)),
        ("lo", ..) | ("wide", 16, _) => map3(|a: u32, b: u32, c: u32| a.wrapping_mul(b).wrapping_add(c)),
        ("wide", 32, true) => map3(|a: i32, b: i32, c: i64| (i64::from(a) * i64::from(b)).wrapping_add(c)),
        ("wide", 32, false) => map3(|a: u32, b: u32, c: u64| (u64::from(a) * u64::from(b)).wrapping_add(c)),
        ("hi", 16, _) => map3(|a: u32, b: u32, c: u32| (a.wrapping_mul(b) >> 16).wrapping_add(c)),
        ("hi", 32, true) => {
            map3(|a: i32, b: i32, c: i32| (((i64::from(a) * i64::from(b)) >> 32) as i32).wrapping_add(c))
        }
        ("hi", 32, false) => {
            map3(|a: u32, b: u32, c: u32| (((u64::from(a) * u64::from(b)) >> 32) as u32).wrapping_add(c))
        }
        ("hi", 64, _) => {
            scalar(move |a, b, c| ((exact(a, ty).wrapping_mul(exact(b, ty)) >> 64) as u64).wrapping_add(c))
        }
        _ => return Err(unsupported()),
    };
    decoder.compute(run, result, &[a, b, c]);
    Ok(())
}

pub fn arithmetic(decoder: &mut Decoder, opcode: &str, ty: Type) -> Result<()> {
    let (wide, signed) = (ty.bits() == 64, ty.is_signed());
    // A division by zero has an unspecified result; all ones is what the hardware gives.
    let run = match (opcode, wide, signed) {
        ("mul" | "mad" | "mul24" | "mad24", ..) => return multiply(decoder, opcode, ty),
        ("add", false, _) => return decoder.apply(map2(u32::wrapping_add), &[ty; 2]),
        ("add", true, _) => return decoder.apply(map2(u64::wrapping_add), &[ty; 2]),
        ("sub", false, _) => return decoder.apply(map2(u32::wrapping_sub), &[ty; 2]),
        ("sub", true, _) => return decoder.apply(map2(u64::wrapping_sub), &[ty; 2]),
        ("neg", false, true) => map1(i32::wrapping_neg),
        ("neg", true, true) => map1(i64::wrapping_neg),
        ("abs", false, true) => map1(i32::wrapping_abs),
        ("abs", true, true) => map1(i64::wrapping_abs),
        ("min", false, true) => map2(i32::min),
        ("min", false, false) => map2(u32::min),
        ("min", true, _) => exactly(ty, i128::min),
        ("max", false, true) => map2(i32::max),
        ("max", false, false) => map2(u32::max),
        ("max", true, _) => exactly(ty, i128::max),
        ("div", false, true) => map2(|a: i32, b: i32| if b == 0 { -1 } else { a.wrapping_div(b) }),
        ("div", false, false) => map2(|a: u32, b: u32| a.checked_div(b).unwrap_or(u32::MAX)),
        ("div", true, _) => exactly(ty, |a, b| a.checked_div(b).unwrap_or(-1)),
        ("rem", false, true) => map2(|a: i32, b: i32| if b == 0 { -1 } else { a.wrapping_rem(b) }),
        ("rem", false, false) => map2(|a: u32, b: u32| a.checked_rem(b).unwrap_or(u32::MAX)),
        ("rem", true, _) => exactly(ty, |a, b| a.checked_rem(b).unwrap_or(-1)),
        _ => return Err(unsupported()),
    };
    let (result, a) = (decoder.destination()?, extended_source(decoder, ty)?);
    let b = if matches!(opcode, "neg" | "abs") { Register::ZERO } else { extended_source(decoder, ty)? };
    decoder.compute(run, result, &[a, b]);
    Ok(())
}
