//! Logic, shifts and bit fields.

use super::integer::{exact, extended_source};
use crate::fault::Result;
use crate::machine::lanes::{map1, map2, map3, scalar};
use crate::ptx::decoder::{Decoder, Register, unsupported};
use crate::ptx::syntax::{Type, U32};

fn integer_type(decoder: &mut Decoder) -> Result<Type> {
    Some(decoder.ty()?).filter(|ty| ty.is_integer()).ok_or_else(unsupported)
}

/// Each half of a 64-bit register is a step of its own.
pub fn bitwise(decoder: &mut Decoder, opcode: &str) -> Result<()> {
    let ty = decoder.ty()?;
    let (result, a) = (decoder.destination()?, decoder.source(ty)?);
    let b = if opcode == "not" { Register::ZERO } else { decoder.source(ty)? };
    let choice = if opcode == "selp" { decoder.source(Type::Pred)? } else { Register::ZERO };
    for half in [Register::lower, Register::upper].into_iter().take(ty.bits().div_ceil(32) as usize) {
        let run = match opcode {
            "and" => map2(|a: u32, b: u32| a & b),
            "or" => map2(|a: u32, b: u32| a | b),
            "xor" => map2(|a: u32, b: u32| a ^ b),
            "not" => map1(|a: u32| !a),
            _ => map3(|a: u32, b: u32, choice: u32| a & choice | b & !choice),
        };
        decoder.compute(run, half(result), &[half(a), half(b), choice]);
    }
    Ok(())
}

pub fn shift(decoder: &mut Decoder, opcode: &str) -> Result<()> {
    let ty = integer_type(decoder)?;
    let run = match (opcode, ty.bits() == 64, ty.is_signed()) {
        ("shl", false, _) => map2(u32::unbounded_shl),
        ("shl", true, _) => map2(u64::unbounded_shl),
        (_, false, false) => map2(u32::unbounded_shr),
        (_, true, false) => map2(u64::unbounded_shr),
        (_, false, true) => map2(|a: i32, by: u32| a >> by.min(31)),
        (_, true, true) => map2(|a: i64, by: u32| a >> by.min(63)),
    };
    let result = decoder.destination()?;
    let inputs = [extended_source(decoder, ty)?, decoder.source(U32)?];
    decoder.compute(run, result, &inputs);
    Ok(())
}

pub fn funnel_shift(decoder: &mut Decoder) -> Result<()> {
    decoder.require(&["b32"])?;
    let left = decoder.choose(&["l", "r"])? == "l";
    let wrap = if decoder.choose(&["wrap", "clamp"])? == "wrap" { 31 } else { u32::MAX };
    let run = map3(move |low: u32, high: u32, by: u32| {
        let by = (by & wrap).min(32);
        let right = if left { 32 - by } else { by };
        low.unbounded_shr(right) | high.unbounded_shl(32 - right)
    });
    decoder.apply(run, &[U32; 3])
}

pub fn lookup(decoder: &mut Decoder) -> Result<()> {
    decoder.require(&["b32"])?;
    let result = decoder.destination()?;
    let inputs = [decoder.source(U32)?, decoder.source(U32)?, decoder.source(U32)?];
    let table = decoder.literal()?;
    let rows: [u32; 8] = std::array::from_fn(|row| (table as u32 >> row & 1).wrapping_neg());
    let run = map3(move |a: u32, b: u32, c: u32| {
        let pick = |by: u32, zero: u32, one: u32| zero ^ (zero ^ one) & by;
        let pair = |row: usize| pick(c, rows[row], rows[row + 1]);
        pick(a, pick(b, pair(0), pair(2)), pick(b, pair(4), pair(6)))
    });
    decoder.compute(run, result, &inputs);
    Ok(())
}

pub fn permute(decoder: &mut Decoder) -> Result<()> {
    decoder.require(&["b32"])?;
    let run = map3(
        #[inline(always)]
        |a: u32, b: u32, selectors: u32| {
            let byte = |position: u32| {
                let selector = selectors >> (4 * position);
                let byte = (if selector & 4 == 0 { a } else { b }) >> (8 * (selector & 3));
                (if selector & 8 == 0 { byte } else { (byte >> 7 & 1).wrapping_neg() } & 0xff)
                    << (8 * position)
            };
            byte(0) | byte(1) | byte(2) | byte(3)
        },
    );
    decoder.apply(run, &[U32; 3])
}

fn ones(count: u64) -> u64 {
    !u64::MAX.unbounded_shl(count as u32)
}

pub fn extract(decoder: &mut Decoder) -> Result<()> {
    let ty = integer_type(decoder)?;
    let run = if ty == U32 {
        map3(|a: u32, start: u32, length: u32| {
            a.unbounded_shr(start & 0xff) & !u32::MAX.unbounded_shl(length & 0xff)
        })
    } else {
        scalar(move |a, start, length| {
            let (field, length) = ((exact(a, ty) >> (start & 0xff).min(64)) as u64, (length & 0xff).min(64));
            let negative = ty.is_signed() && length > 0 && field >> (length - 1) & 1 == 1;
            if negative { field | !ones(length) } else { field & ones(length) }
        })
    };
    decoder.apply(run, &[ty, U32, U32])
}

pub fn insert(decoder: &mut Decoder) -> Result<()> {
    let ty = integer_type(decoder)?;
    let (result, field, base) = (decoder.destination()?, decoder.source(ty)?, decoder.source(ty)?);
    let range = [decoder.source(U32)?, decoder.source(U32)?];
    let mask = map2(|start: u32, length: u32| ones((length & 0xff).into()).unbounded_shl(start & 0xff));
    let mask = decoder.derive(mask, &range);
    let field =
        decoder.derive(map2(|field: u64, start: u32| field.unbounded_shl(start & 0xff)), &[field, range[0]]);
    decoder.compute(
        map3(|field: u64, base: u64, mask: u64| field & mask | base & !mask),
        result,
        &[field, base, mask],
    );
    Ok(())
}

pub fn count(decoder: &mut Decoder, opcode: &str) -> Result<()> {
    let ty = integer_type(decoder)?;
    let spare = 64 - ty.bits();
    let run = match opcode {
        "popc" => scalar(move |a, _, _| (a << spare).count_ones().into()),
        "clz" => scalar(move |a, _, _| (a << spare).leading_zeros().min(ty.bits()).into()),
        "brev" => scalar(move |a, _, _| (a << spare).reverse_bits()),
        _ => {
            let from_top = decoder.flag("shiftamt");
            scalar(move |a, _, _| {
                let value = exact(a, ty);
                let top = value.max(!value).checked_ilog2();
                top.map_or(u32::MAX, |top| if from_top { ty.bits() - 1 - top } else { top }).into()
            })
        }
    };
    decoder.apply(run, &[ty])
}
