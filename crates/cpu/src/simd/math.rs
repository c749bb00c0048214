use std::f32::consts::LOG2_E;

use fearless_simd::prelude::*;

/// Below this, `exp` is no normal f32.
const UNDERFLOW: f32 = -87.0;
/// Adding this rounds to a whole number, and leaves it in the low bits with f32's exponent bias.
const ROUNDER: f32 = ((3 << 22) + 127) as f32;
/// ln 2 in two parts. The first has 9 bits, so its multiples are exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

/// `exp(x)` for `x <= 0`, within 2e-7 of its size. It is 0 below -87, and NaN stays NaN.
#[inline(always)]
pub fn exp_nonpositive<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let (power, excess) = exp_parts(simd, x);
    x.simd_lt(UNDERFLOW).select(S::f32s::splat(simd, 0.0), power.mul_add(excess, power))
}

/// `tanh(x)`, within 4e-7 of its size even near 0.
#[inline(always)]
pub fn tanh<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let exponent = x.abs() * -2.0;
    let (power, excess) = exp_parts(simd, exponent);
    let exp_less_one = power.mul_add(excess, power - 1.0);
    exponent
        .simd_lt(UNDERFLOW)
        .select(S::f32s::splat(simd, 1.0), exp_less_one / (exp_less_one + 2.0))
        .copysign(x)
}

/// `exp(x) = power * (1 + excess)`, where `power` is the nearest power of two.
#[inline(always)]
fn exp_parts<S: Simd>(simd: S, x: S::f32s) -> (S::f32s, S::f32s) {
    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let doublings = rounded - ROUNDER;
    let rest = doublings.mul_add(-LN_2_LOW, doublings.mul_add(-LN_2_HIGH, x));
    let mut series = S::f32s::splat(simd, 1.0 / 5040.0).mul_add(rest, 1.0 / 720.0);
    series = series.mul_add(rest, 1.0 / 120.0).mul_add(rest, 1.0 / 24.0);
    series = series.mul_add(rest, 1.0 / 6.0).mul_add(rest, 0.5).mul_add(rest, 1.0);
    (S::f32s::from_bits(rounded.to_bits() << 23), series * rest)
}
