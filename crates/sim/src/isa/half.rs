//! f16 and bf16 arithmetic. A lone half is computed as a pair whose upper half nothing reads.

use super::float::{exp2, maximum, minimum};
use super::minifloat::{Bf16, F16, Minifloat};
use crate::fault::Result;
use crate::machine::lanes::{Step, map3, scalar};
use crate::ptx::decoder::{Decoder, unsupported};
use crate::ptx::syntax::Type;

#[inline(always)]
fn on_pair<H: Minifloat>(f: impl Fn(f32, f32, f32) -> f32, a: u32, b: u32, c: u32) -> u32 {
    let low = H::narrow(f(H::widen(a), H::widen(b), H::widen(c)));
    low | H::narrow(f(H::widen(a >> 16), H::widen(b >> 16), H::widen(c >> 16))) << 16
}

fn vector<H: Minifloat>(f: impl Fn(f32, f32, f32) -> f32 + Copy + Send + Sync + 'static) -> Step {
    map3(
        #[inline(always)]
        move |a, b, c| on_pair::<H>(f, a, b, c),
    )
}

/// `a * b + c` rounded to odd, so that rounding it to a half is as if rounding once.
#[inline(always)]
fn fused(a: f32, b: f32, c: f32) -> f32 {
    let product = a * b;
    let sum = product + c;
    let c_part = sum - product;
    let error = (product - (sum - c_part)) + (c - c_part);
    let overshot = (error.to_bits() ^ sum.to_bits()) >> 31;
    if error.abs() > 0.0 { f32::from_bits(sum.to_bits().wrapping_sub(overshot) | 1) } else { a.mul_add(b, c) }
}

fn operation<H: Minifloat>(decoder: &mut Decoder, opcode: &str) -> Result<(Step, usize)> {
    let bfloat = H::MANTISSA == Bf16::MANTISSA;
    match opcode {
        "add" | "sub" | "mul" => {
            decoder.needs(if bfloat { 90 } else { 53 })?;
            decoder.flag("rn");
        }
        "fma" => decoder.require(&["rn"])?,
        "min" | "max" => decoder.needs(80)?,
        "ex2" | "tanh" => {
            decoder.needs(if bfloat { 90 } else { 75 }).and_then(|()| decoder.require(&["approx"]))?
        }
        _ => {}
    }
    let per_lane =
        |f: fn(f32, f32, f32) -> f32| scalar(move |a, b, _| on_pair::<H>(f, a as u32, b as u32, 0).into());
    Ok(match opcode {
        "add" => (vector::<H>(|a, b, _| a + b), 2),
        "sub" => (vector::<H>(|a, b, _| a - b), 2),
        "mul" => (vector::<H>(|a, b, _| a * b), 2),
        "fma" => (vector::<H>(fused), 3),
        "min" => (per_lane(|a, b, _| minimum(a, b)), 2),
        "max" => (per_lane(|a, b, _| maximum(a, b)), 2),
        "neg" => (per_lane(|a, _, _| -a), 1),
        "abs" => (per_lane(|a, _, _| a.abs()), 1),
        "ex2" if !bfloat => (per_lane(|a, _, _| exp2(a)), 1),
        "tanh" => (per_lane(|a, _, _| a.tanh()), 1),
        _ => return Err(unsupported()),
    })
}

pub fn arithmetic(decoder: &mut Decoder, opcode: &str, ty: Type) -> Result<()> {
    let (run, inputs) = match ty {
        Type::F16 | Type::F16x2 => operation::<F16>(decoder, opcode)?,
        Type::Bf16 | Type::Bf16x2 => decoder.needs(80).and_then(|()| operation::<Bf16>(decoder, opcode))?,
        _ => return Err(unsupported()),
    };
    decoder.apply(run, &[ty; 3][..inputs])
}
