//! `cvt`. Halves and fp8 go by way of f32, which holds each of them exactly.

use super::float::{Rounding, flushed, saturate};
use super::integer::{exact, extend, extension};
use super::minifloat::{Bf16, E4m3, E5m2, F16, Minifloat};
use crate::fault::Result;
use crate::machine::lanes::{Step, Value, flush, map1, map2, scalar};
use crate::ptx::decoder::{Decoder, Register, unsupported};
use crate::ptx::syntax::{Type, U32};

/// Writes an integer to a register, which may be wider than its type.
pub fn widen_into(decoder: &mut Decoder, result: Register, value: Register, ty: Type) {
    if ty.bits() < 32 {
        decoder.compute(extension(ty.bits(), ty.is_signed()), result.lower(), &[value]);
    } else if result.low != value.low {
        decoder.copy(result.lower(), value);
    }
    match (result.is_wide(), ty.bits(), ty.is_signed()) {
        (false, ..) => {}
        (_, 64, _) => decoder.copy(result.upper(), value.upper()),
        (.., true) => decoder.compute(map1(|low: i32| low >> 31), result.upper(), &[result.lower()]),
        (.., false) => decoder.copy(result.upper(), Register::ZERO),
    }
}

fn clamp(value: i128, ty: Type) -> u64 {
    let largest = (1 << (ty.bits() - u32::from(ty.is_signed()))) - 1;
    value.clamp(if ty.is_signed() { !largest } else { 0 }, largest) as u64
}

fn integer_to_float(to: Type, from: Type, rounding: Rounding) -> Result<Step> {
    Ok(match (to, from, rounding) {
        (Type::F32, Type::Signed(..=32), Rounding::Nearest) => map1(|a: i32| a as f32),
        (Type::F32, Type::Unsigned(..=32), Rounding::Nearest) => map1(|a: u32| a as f32),
        (Type::F32, ..) => scalar(move |a, _, _| {
            let value = exact(a, from);
            rounding.to_f32(value as f64, (value - value as f64 as i128) as f64).words()
        }),
        (Type::F64, _, Rounding::Nearest) => scalar(move |a, _, _| (exact(a, from) as f64).to_bits()),
        _ => return Err(unsupported()),
    })
}

fn to_whole(rounding: Rounding) -> fn(f64) -> f64 {
    match rounding {
        Rounding::Nearest => f64::round_ties_even,
        Rounding::TowardZero => f64::trunc,
        Rounding::Down => f64::floor,
        Rounding::Up => f64::ceil,
    }
}

fn as_f64(bits: u64, ty: Type) -> f64 {
    if ty == Type::F64 { f64::from_bits(bits) } else { f32::from_bits(bits as u32).into() }
}

fn float_to_integer(to: Type, from: Type, rounding: Rounding) -> Step {
    let whole = to_whole(rounding);
    let nan = if from == Type::F64 || to.bits() == 64 { 1 << (to.bits() - 1) } else { 0 };
    match (to, from, rounding) {
        (Type::Signed(32), Type::F32, Rounding::Nearest) => map1(|a: f32| a.round_ties_even() as i32),
        (Type::Signed(32), Type::F32, Rounding::TowardZero) => map1(|a: f32| a as i32),
        _ => scalar(move |a, _, _| {
            let value = as_f64(a, from);
            if value.is_nan() { nan } else { clamp(whole(value) as i128, to) }
        }),
    }
}

/// The first input goes to the upper half.
fn narrow_pair<M: Minifloat>(finite: bool) -> Step {
    let limit = M::LARGEST + u32::from(!finite);
    map2(
        #[inline(always)]
        move |high: f32, low: f32| M::narrow_to(high, limit) << M::BITS | M::narrow_to(low, limit),
    )
}

fn widen_pair<M: Minifloat>() -> Step {
    map1(
        #[inline(always)]
        |pair: u32| F16::narrow(M::widen(pair >> 8)) << 16 | F16::narrow(M::widen(pair)),
    )
}

fn narrowing(decoder: &mut Decoder, to: Type) -> Result<Step> {
    decoder.require(&["rn"])?;
    let finite = decoder.flag_from(80, &["satfinite"])?;
    let (sm, run) = match to {
        Type::F16 => (0, narrow_pair::<F16>(finite)),
        Type::F16x2 => (80, narrow_pair::<F16>(finite)),
        Type::Bf16 | Type::Bf16x2 => (80, narrow_pair::<Bf16>(finite)),
        Type::E4m3x2 if finite => (89, narrow_pair::<E4m3>(true)),
        Type::E5m2x2 if finite => (89, narrow_pair::<E5m2>(true)),
        _ => return Err(unsupported()),
    };
    decoder.needs(sm).map(|()| run)
}

/// To a half, a pair of halves or a pair of fp8.
fn to_minifloat(
    decoder: &mut Decoder,
    to: Type,
    from: Type,
    result: Register,
    value: Register,
) -> Result<()> {
    let inputs = match (to, from) {
        (Type::F16x2, Type::E4m3x2 | Type::E5m2x2) => {
            decoder.needs(89).and_then(|()| decoder.require(&["rn"]))?;
            let run = if from == Type::E4m3x2 { widen_pair::<E4m3>() } else { widen_pair::<E5m2>() };
            decoder.compute(run, result, &[value]);
            return Ok(());
        }
        (Type::F16 | Type::Bf16, Type::F32) => [Register::ZERO, value],
        (_, Type::F32) => [value, decoder.source(from)?],
        (Type::E4m3x2 | Type::E5m2x2, Type::F16x2) => {
            let high = decoder.derive(map1(|pair: u32| pair >> 16), &[value]);
            [high, value].map(|half| decoder.derive(map1(F16::widen), &[half]))
        }
        // f32 is exact for every integer that these two do not overflow on or round twice.
        (Type::F16, Type::Signed(_) | Type::Unsigned(_))
        | (Type::Bf16, Type::Signed(..=16) | Type::Unsigned(..=16)) => {
            decoder.needs(if to == Type::Bf16 { 90 } else { 0 })?;
            let value = extend(decoder, value, from);
            [Register::ZERO, decoder.derive(integer_to_float(Type::F32, from, Rounding::Nearest)?, &[value])]
        }
        _ => return Err(unsupported()),
    };
    let run = narrowing(decoder, to)?;
    decoder.compute(run, result, &inputs);
    Ok(())
}

pub fn decode(decoder: &mut Decoder) -> Result<()> {
    let (to, from) = (decoder.ty()?, decoder.ty()?);
    let (result, value) = (decoder.destination()?, decoder.source(from)?);
    let ftz = (to == Type::F32 || from == Type::F32) && decoder.flag("ftz");
    let (value, from) = match from {
        Type::F16 => (decoder.derive(map1(F16::widen), &[value]), Type::F32),
        Type::Bf16 => decoder.needs(80).map(|()| (decoder.derive(map1(Bf16::widen), &[value]), Type::F32))?,
        _ => (flushed(decoder, value, ftz && from == Type::F32), from),
    };
    if !to.is_integer() && !matches!(to, Type::F32 | Type::F64) {
        return to_minifloat(decoder, to, from, result, value);
    }
    let saturating = decoder.flag("sat");
    let whole = decoder.modifier(|name| Rounding::parse(name.strip_suffix('i')?));
    let rounding = decoder.modifier(Rounding::parse);
    let value = if from.is_integer() { extend(decoder, value, from) } else { value };
    let run = match (to, from, whole, rounding) {
        (_, _, None, None) if to.is_integer() && from.is_integer() && !saturating => {
            // The narrower type decides, except that a narrow negative value can become a wider unsigned one.
            let narrower = if to.bits() <= from.bits() || to.bits() == 16 {
                to
            } else if from == U32 {
                from
            } else {
                Type::Signed(32)
            };
            widen_into(decoder, result, value, narrower);
            return Ok(());
        }
        (_, _, None, None) if to.is_integer() && from.is_integer() => {
            scalar(move |a, _, _| clamp(exact(a, from), to))
        }
        (_, _, None, Some(rounding)) if from.is_integer() => integer_to_float(to, from, rounding)?,
        (_, Type::F32 | Type::F64, Some(rounding), None) if to.is_integer() => {
            float_to_integer(to, from, rounding)
        }
        (Type::F32, Type::F32, Some(rounding), None) => {
            scalar(move |a, _, _| (to_whole(rounding)(as_f64(a, from)) as f32).words())
        }
        (Type::F64, Type::F64, Some(rounding), None) => {
            scalar(move |a, _, _| to_whole(rounding)(as_f64(a, from)).words())
        }
        (Type::F32, Type::F32, None, None) => map1(|a: f32| a),
        (Type::F64, Type::F32, None, None) => scalar(move |a, _, _| as_f64(a, from).words()),
        (Type::F32, Type::F64, None, Some(rounding)) => {
            scalar(move |a, _, _| rounding.to_f32(as_f64(a, from), 0.0).words())
        }
        _ => return Err(unsupported()),
    };
    decoder.compute(run, result, &[value]);
    match to {
        Type::F32 if ftz && from == Type::F64 => decoder.compute(map1(flush), result, &[result]),
        Type::F64 if saturating => return Err(unsupported()),
        _ => {}
    }
    if to == Type::F32 && saturating {
        decoder.compute(map1(saturate), result, &[result]);
    }
    Ok(())
}
