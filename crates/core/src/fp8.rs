/// An 8-bit float: sign, 4 exponent bits (bias 7), 3 mantissa bits. It has no infinities, and
/// `0x7f` and `0xff` are NaN.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct F8E4M3(pub u8);

/// Multiplying by this lines an f32's exponent field up with e4m3's, subnormals included.
const REBIAS: f32 = f32::from_bits((127 + 120) << 23);
const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
const SUBNORMAL_STEP: f32 = SMALLEST_NORMAL / 8.0;

impl F8E4M3 {
    /// The largest finite value.
    pub const MAX: f32 = 448.0;

    /// Rounds to nearest even. Values past [`Self::MAX`], infinities too, saturate; NaN gives `0x7f`.
    #[inline]
    pub fn from_f32(value: f32) -> Self {
        if value.is_nan() {
            return Self(0x7f);
        }
        let magnitude = value.abs().min(Self::MAX);
        let code = if magnitude < SMALLEST_NORMAL {
            (magnitude / SUBNORMAL_STEP).round_ties_even() as u32
        } else {
            let bits = magnitude.to_bits();
            ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) - (120 << 3)
        };
        Self(code as u8 | u8::from(value.is_sign_negative()) << 7)
    }

    /// The exact value.
    #[inline]
    pub fn to_f32(self) -> f32 {
        let (sign, code) = (u32::from(self.0 & 0x80), u32::from(self.0 & 0x7f));
        if code == 0x7f { f32::NAN } else { f32::from_bits(sign << 24 | code << 20) * REBIAS }
    }
}

#[cfg(test)]
mod tests {
    use super::F8E4M3;

    fn by_definition(code: u8) -> f32 {
        let (exponent, mantissa) = (i32::from(code >> 3), f32::from(code & 7) / 8.0);
        if exponent == 0 { mantissa / 64.0 } else { (1.0 + mantissa) * 2f32.powi(exponent - 7) }
    }

    #[test]
    fn every_code_round_trips() {
        for code in 0..0x7f {
            for (byte, value) in [(code, by_definition(code)), (code | 0x80, -by_definition(code))] {
                assert_eq!(F8E4M3(byte).to_f32().to_bits(), value.to_bits());
                assert_eq!(F8E4M3::from_f32(value), F8E4M3(byte));
            }
        }
        assert!(F8E4M3(0x7f).to_f32().is_nan() && F8E4M3(0xff).to_f32().is_nan());
    }

    #[test]
    fn ties_go_to_even_and_large_values_saturate() {
        for code in 0..0x7e {
            let tie = (by_definition(code) + by_definition(code + 1)) / 2.0;
            assert_eq!(F8E4M3::from_f32(tie).0, code + code % 2);
            assert_eq!(F8E4M3::from_f32(tie.next_down()).0, code);
            assert_eq!(F8E4M3::from_f32(tie.next_up()).0, code + 1);
        }
        assert_eq!(F8E4M3::from_f32(1000.0).to_f32(), 448.0);
        assert_eq!(F8E4M3::from_f32(f32::NEG_INFINITY).to_f32(), -448.0);
    }
}
