//! f32 and f64 arithmetic. An approximate instruction is computed at least as well as the ISA promises.

use std::f64::consts::TAU;

use crate::fault::Result;
use crate::machine::lanes::{Flushed, Step, Value, flush, map1, map2, map3, scalar};
use crate::ptx::decoder::{Decoder, Register, unsupported};
use crate::ptx::syntax::Type;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rounding {
    Nearest,
    TowardZero,
    Down,
    Up,
}

impl Rounding {
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "rn" => Self::Nearest,
            "rz" => Self::TowardZero,
            "rm" => Self::Down,
            "rp" => Self::Up,
            _ => return None,
        })
    }

    /// Rounds `value + error`, where `error` is what rounding to f64 lost.
    pub fn to_f32(self, value: f64, error: f64) -> f32 {
        // Rounding to odd keeps a second rounding right.
        let value = match error.partial_cmp(&0.0) {
            Some(std::cmp::Ordering::Greater) if value.to_bits() & 1 == 0 => value.next_up(),
            Some(std::cmp::Ordering::Less) if value.to_bits() & 1 == 0 => value.next_down(),
            _ => value,
        };
        let nearest = value as f32;
        let (above, below) = (f64::from(nearest) > value, f64::from(nearest) < value);
        match self {
            Self::Down if above => nearest.next_down(),
            Self::Up if below => nearest.next_up(),
            Self::TowardZero if above && value > 0.0 => nearest.next_down(),
            Self::TowardZero if below && value < 0.0 => nearest.next_up(),
            _ => nearest,
        }
    }

    fn sum(self, a: f64, b: f64) -> f32 {
        // Only when rounding down does an exact cancellation give -0.
        let sum = if self == Self::Down { -(-a - b) } else { a + b };
        let b_part = sum - a;
        self.to_f32(sum, (a - (sum - b_part)) + (b - b_part))
    }
}

pub fn flushed(decoder: &mut Decoder, value: Register, ftz: bool) -> Register {
    if ftz { decoder.derive(map1(flush), &[value]) } else { value }
}

#[inline(always)]
pub fn saturate(value: f32) -> f32 {
    if value > 0.0 { value.min(1.0) } else { 0.0 }
}

/// A NaN loses to a number, and -0 is less than +0.
#[inline(always)]
pub fn minimum(a: f32, b: f32) -> f32 {
    let tie = f32::from_bits(a.to_bits() | b.to_bits());
    if a == b {
        tie
    } else if a < b || b.is_nan() {
        a
    } else {
        b
    }
}

#[inline(always)]
pub fn maximum(a: f32, b: f32) -> f32 {
    -minimum(-a, -b)
}

/// Within 2 ulp, by the Taylor series on [-1/2, 1/2], in a form that vectorises.
#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    const SHIFTER: f32 = 12_582_912.0;
    let x = x.clamp(-200.0, 200.0);
    let shifted = x + SHIFTER;
    let t = (x - (shifted - SHIFTER)) * std::f32::consts::LN_2;
    let tail = 1.0 / 24.0 + t * (1.0 / 120.0 + t * (1.0 / 720.0 + t * (1.0 / 5040.0)));
    let series = 1.0 + t * (1.0 + t * (0.5 + t * (1.0 / 6.0 + t * tail)));
    let whole = shifted.to_bits().wrapping_sub(SHIFTER.to_bits()) as i32;
    let power = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) as u32) << 23);
    series * power(whole >> 1) * power(whole.wrapping_sub(whole >> 1))
}

/// The hardware scales an angle to turns in f32, so large angles lose accuracy as they do there.
fn reduced(angle: f32) -> f64 {
    f64::from((angle * (1.0 / TAU) as f32).fract()) * TAU
}

fn vector(ftz: bool, f: impl Fn(f32, f32, f32) -> f32 + Send + Sync + 'static) -> Step {
    if ftz {
        map3(
            #[inline(always)]
            move |a: Flushed, b: Flushed, c: Flushed| Flushed(f(a.0, b.0, c.0)),
        )
    } else {
        map3(f)
    }
}

fn per_lane(ftz: bool, f: impl Fn(f32, f32, f32) -> f32 + Send + Sync + 'static) -> Step {
    let clean = move |bits: u64| if ftz { flush(bits as u32) } else { bits as u32 };
    scalar(move |a, b, c| {
        let [a, b, c] = [a, b, c].map(|bits| f32::from_bits(clean(bits)));
        clean(f(a, b, c).words()).into()
    })
}

fn arity(opcode: &str) -> usize {
    match opcode {
        "fma" | "mad" => 3,
        "add" | "sub" | "mul" | "div" | "min" | "max" | "copysign" => 2,
        _ => 1,
    }
}

fn directed(opcode: &str, ftz: bool, rounding: Rounding) -> Result<Step> {
    let terms: fn(f64, f64, f64) -> (f64, f64) = match opcode {
        "add" => |a, b, _| (a, b),
        "sub" => |a, b, _| (a, -b),
        "mul" => |a, b, _| (a * b, 0f64.copysign(a * b)),
        "fma" | "mad" => |a, b, c| (a * b, c),
        _ => return Err(unsupported()),
    };
    Ok(per_lane(ftz, move |a, b, c| {
        let (x, y) = terms(a.into(), b.into(), c.into());
        rounding.sum(x, y)
    }))
}

fn approximate(decoder: &mut Decoder, opcode: &str, ftz: bool) -> Result<Step> {
    Ok(match opcode {
        "ex2" => vector(
            ftz,
            #[inline(always)]
            |a, _, _| exp2(a),
        ),
        "rcp" => vector(ftz, |a, _, _| 1.0 / a),
        "div" => vector(ftz, |a, b, _| a * f32::from_bits(flush((1.0 / b).to_bits()))),
        "sqrt" => per_lane(ftz, |a, _, _| a.sqrt()),
        "rsqrt" => per_lane(ftz, |a, _, _| f64::from(a).sqrt().recip() as f32),
        "lg2" => per_lane(ftz, |a, _, _| a.log2()),
        "sin" => per_lane(ftz, |a, _, _| reduced(a).sin() as f32),
        "cos" => per_lane(ftz, |a, _, _| reduced(a).cos() as f32),
        "tanh" => decoder.needs(75).map(|()| per_lane(ftz, |a, _, _| a.tanh()))?,
        _ => return Err(unsupported()),
    })
}

fn test_class(decoder: &mut Decoder, ty: Type) -> Result<()> {
    let holds: fn(f64) -> bool = match decoder.choose(&["finite", "infinite", "number", "notanumber"])? {
        "finite" => f64::is_finite,
        "infinite" => f64::is_infinite,
        "number" => |a| !a.is_nan(),
        _ => f64::is_nan,
    };
    let value =
        move |bits| if ty == Type::F64 { f64::from_bits(bits) } else { f32::from_bits(bits as u32).into() };
    decoder.apply(scalar(move |a, _, _| holds(value(a)).words()), &[ty])
}

pub fn single(decoder: &mut Decoder, opcode: &str) -> Result<()> {
    let (ftz, saturating) = (decoder.flag("ftz"), decoder.flag("sat"));
    let extremum = matches!(opcode, "min" | "max");
    let run = match (opcode, decoder.modifier(Rounding::parse)) {
        ("testp", None) => return test_class(decoder, Type::F32),
        (_, None) if decoder.flag("approx") => approximate(decoder, opcode, ftz)?,
        (_, Some(rounding)) if rounding != Rounding::Nearest => directed(opcode, ftz, rounding)?,
        ("add", _) => vector(ftz, |a, b, _| a + b),
        ("sub", _) => vector(ftz, |a, b, _| a - b),
        ("mul", _) => vector(ftz, |a, b, _| a * b),
        ("fma" | "mad", Some(_)) => vector(ftz, f32::mul_add),
        ("div", rounding) if rounding.is_some() || decoder.flag("full") => vector(ftz, |a, b, _| a / b),
        // These two approximations are correctly rounded.
        ("rcp" | "sqrt", Some(_)) => approximate(decoder, opcode, ftz)?,
        (_, None) if extremum && decoder.flag_from(80, &["NaN"])? => {
            let pick = if opcode == "min" { minimum } else { maximum };
            per_lane(ftz, move |a, b, _| if a.is_nan() || b.is_nan() { f32::NAN } else { pick(a, b) })
        }
        ("min", None) => vector(ftz, |a, b, _| minimum(a, b)),
        ("max", None) => vector(ftz, |a, b, _| maximum(a, b)),
        ("abs", None) => vector(ftz, |a, _, _| a.abs()),
        ("neg", None) => vector(ftz, |a, _, _| -a),
        ("copysign", None) => map2(|sign: u32, size: u32| sign & 0x8000_0000 | size & 0x7fff_ffff),
        _ => return Err(unsupported()),
    };
    let result = decoder.destination()?;
    let mut inputs = [Register::ZERO; 3];
    for input in &mut inputs[..arity(opcode)] {
        *input = decoder.source(Type::F32)?;
    }
    decoder.compute(run, result, &inputs);
    if saturating {
        decoder.compute(map1(saturate), result, &[result]);
    }
    Ok(())
}

pub fn double(decoder: &mut Decoder, opcode: &str) -> Result<()> {
    decoder.flag("rn");
    let f: fn(f64, f64, f64) -> f64 = match opcode {
        "testp" => return test_class(decoder, Type::F64),
        "add" => |a, b, _| a + b,
        "sub" => |a, b, _| a - b,
        "mul" => |a, b, _| a * b,
        "fma" | "mad" => f64::mul_add,
        "div" => |a, b, _| a / b,
        "rcp" => |a, _, _| a.recip(),
        "sqrt" => |a, _, _| a.sqrt(),
        "min" => |a, b, _| a.min(b),
        "max" => |a, b, _| a.max(b),
        "abs" => |a, _, _| a.abs(),
        "neg" => |a, _, _| -a,
        "copysign" => |sign, size, _| size.copysign(sign),
        _ => return Err(unsupported()),
    };
    let run = scalar(move |a, b, c| f(f64::from_bits(a), f64::from_bits(b), f64::from_bits(c)).to_bits());
    decoder.apply(run, &[Type::F64; 3][..arity(opcode)])
}
