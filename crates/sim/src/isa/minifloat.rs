//! f16, bf16 and fp8 to and from f32, with no branches, so that a warp's worth vectorises.

const F32_INFINITY: u32 = 0x7f80_0000;

pub trait Minifloat: 'static {
    const BITS: u32;
    const MANTISSA: u32;
    const LARGEST: u32;
    /// The code after `LARGEST` is infinity, where a format has one.
    const HAS_INFINITY: bool = true;
    const MAGNITUDE: u32 = (1 << (Self::BITS - 1)) - 1;
    /// The f32 exponent field of the smallest normal number.
    const LEAST_EXPONENT: u32 = 129 - (1 << (Self::BITS - Self::MANTISSA - 2));

    /// Ignores the bits above `BITS`.
    #[inline(always)]
    fn widen(code: u32) -> f32 {
        let magnitude = code & Self::MAGNITUDE;
        let moved = magnitude << (23 - Self::MANTISSA);
        let least = Self::LEAST_EXPONENT << 23;
        let bits = if magnitude > Self::LARGEST {
            moved | F32_INFINITY
        } else if magnitude >> Self::MANTISSA == 0 {
            (f32::from_bits(moved + least) - f32::from_bits(least)).to_bits()
        } else {
            moved + least - (1 << 23)
        };
        f32::from_bits(bits | (code & (Self::MAGNITUDE + 1)) << (32 - Self::BITS))
    }

    /// Rounds to nearest even, and then caps the magnitude's code at `limit`.
    #[inline(always)]
    fn narrow_to(value: f32, limit: u32) -> u32 {
        let dropped = 23 - Self::MANTISSA;
        let size = value.abs().to_bits();
        let code = if size < Self::LEAST_EXPONENT << 23 {
            // Adding a number whose last place is the subnormals' step rounds to that step.
            let shifter = (Self::LEAST_EXPONENT + dropped) << 23;
            (value.abs() + f32::from_bits(shifter)).to_bits() - shifter
        } else {
            let rebiased = size - ((Self::LEAST_EXPONENT - 1) << 23);
            (rebiased + (1 << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped
        };
        if value.is_nan() {
            Self::MAGNITUDE
        } else {
            code.min(limit) | value.to_bits() >> 31 << (Self::BITS - 1)
        }
    }

    #[inline(always)]
    fn narrow(value: f32) -> u32 {
        Self::narrow_to(value, Self::LARGEST + u32::from(Self::HAS_INFINITY))
    }
}

pub struct F16;
pub struct Bf16;
pub struct E4m3;
pub struct E5m2;

impl Minifloat for F16 {
    const BITS: u32 = 16;
    const MANTISSA: u32 = 10;
    const LARGEST: u32 = 0x7bff;
}

impl Minifloat for Bf16 {
    const BITS: u32 = 16;
    const MANTISSA: u32 = 7;
    const LARGEST: u32 = 0x7f7f;

    #[inline(always)]
    fn widen(code: u32) -> f32 {
        f32::from_bits(code << 16)
    }
}

impl Minifloat for E4m3 {
    const BITS: u32 = 8;
    const MANTISSA: u32 = 3;
    const LARGEST: u32 = 0x7e;
    const HAS_INFINITY: bool = false;
}

impl Minifloat for E5m2 {
    const BITS: u32 = 8;
    const MANTISSA: u32 = 2;
    const LARGEST: u32 = 0x7b;
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    fn same(ours: f32, theirs: f32) -> bool {
        ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan()
    }

    #[test]
    fn halves_agree_with_the_half_crate() {
        for code in 0..=u16::MAX {
            assert!(same(F16::widen(code.into()), f16::from_bits(code).to_f32()), "{code:#x}");
            // Every tie of either format, and its neighbours.
            for low in (0..16).flat_map(|top| [top << 12, top << 12 | 1, top << 12 | 0xfff]) {
                let value = f32::from_bits(u32::from(code) << 16 | low);
                assert!(same(F16::widen(F16::narrow(value)), f16::from_f32(value).to_f32()), "{value}");
                assert!(same(Bf16::widen(Bf16::narrow(value)), bf16::from_f32(value).to_f32()), "{value}");
            }
        }
    }

    #[test]
    fn e4m3_follows_its_definition_and_rounds_ties_to_even() {
        for code in 0..0x7fu32 {
            let (exponent, mantissa) = (code as i32 >> 3, (code & 7) as f32 / 8.0);
            let value =
                if exponent == 0 { mantissa / 64.0 } else { (1.0 + mantissa) * 2f32.powi(exponent - 7) };
            assert_eq!((E4m3::widen(code), E4m3::widen(code | 0x80)), (value, -value));
            assert_eq!(E4m3::narrow(-value), code | 0x80);
            if code > 0 {
                assert_eq!(E4m3::narrow((value + E4m3::widen(code - 1)) / 2.0), code & !1);
            }
        }
        assert!(E4m3::widen(0x7f).is_nan());
        assert_eq!([f32::INFINITY, 500.0, f32::NAN].map(E4m3::narrow), [0x7e, 0x7e, 0x7f]);
    }
}
