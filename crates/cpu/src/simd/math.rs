use std::f32::consts::{LN_2, LOG2_E};

use fearless_simd::prelude::*;

/// Below this, `exp` is no normal f32.
const UNDERFLOW: f32 = -87.0;
/// Adding this rounds to a whole number, and leaves it in the low bits with f32's exponent bias.
const ROUNDER: f32 = ((3 << 22) + 127) as f32;
/// ln 2 in two parts. The first has 9 bits, so its multiples are exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
/// The square of the largest remainder, ln 2 / 2.
const REACH: f32 = LN_2 * LN_2 / 4.0;
const THIRD: f32 = 1.0 / 6.0 - REACH * REACH * 5.0 / 16.0 / 5040.0;
const FIFTH: f32 = 1.0 / 120.0 + REACH * 5.0 / 4.0 / 5040.0;

/// `exp(x)` for `x` up to 88, within 3e-7 of its size. It is 0 below -87, and NaN stays NaN.
#[inline(always)]
pub fn exp<S: Simd, V: SimdFloat<S, Element = f32>>(simd: S, x: V) -> V {
    let (power, excess) = exp_parts(x);
    x.simd_lt(UNDERFLOW).select(V::splat(simd, 0.0), power.mul_add(excess, power))
}

/// `tanh(x)`, within 5e-7 of its size even near 0.
#[inline(always)]
pub fn tanh<S: Simd, V: SimdFloat<S, Element = f32>>(simd: S, x: V) -> V {
    let exponent = x.abs() * -2.0;
    let (power, excess) = exp_parts(exponent);
    let exp_less_one = power.mul_add(excess, power - 1.0);
    exponent.simd_lt(UNDERFLOW).select(V::splat(simd, 1.0), exp_less_one / (exp_less_one + 2.0)).copysign(x)
}

/// `exp(x) = power * (1 + excess)`, where `power` is the nearest power of two.
#[inline(always)]
fn exp_parts<S: Simd, V: SimdFloat<S, Element = f32>>(x: V) -> (V, V) {
    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let doublings = rounded - ROUNDER;
    let rest = doublings.mul_add(-LN_2_LOW, doublings.mul_add(-LN_2_HIGH, x));
    // Taylor's series to the sixth power, with its seventh-power term economised into the third and fifth. It is
    // summed as a tree, because the chain's length sets the speed.
    let square = rest * rest;
    let (low, high) = (rest.mul_add(THIRD, 0.5), rest.mul_add(FIFTH, 1.0 / 24.0));
    let series = square.mul_add(square.mul_add(1.0 / 720.0, high), low);
    (V::from_bits(rounded.to_bits() << 23), square.mul_add(series, rest))
}
