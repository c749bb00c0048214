//! Quantising rows for a KV cache. Every step is an IEEE f32 operation, so a GPU gives the same bytes.

use warpcell_core::F8E4M3;

use crate::Level;

/// The least scale, as a share of the row's largest magnitude. It keeps the zero point exact in f32.
const LEAST_RELATIVE_SCALE: f32 = 1.0 / (1u64 << 16) as f32;
/// The scale of a row of zeros.
const LEAST_SCALE: f32 = 1.0 / (1u64 << 60) as f32;
/// Adding this to a small whole number leaves it in the low bits, in two's complement.
const TO_LOW_BITS: f32 = (3 << 22) as f32;

/// Stores `row / scale` as e4m3, saturating.
pub fn fp8(row: &[f32], scale: f32, codes: &mut [u8]) {
    Level::current().vectorize(
        #[inline(always)]
        || {
            for (code, value) in codes.iter_mut().zip(row) {
                *code = F8E4M3::from_f32(value / scale).0;
            }
        },
    );
}

/// Stores signed bytes, and gives `[zero, scale]`, where `value = (code - zero) * scale`.
pub fn int8(row: &[f32], codes: &mut [u8]) -> [f32; 2] {
    Level::current().vectorize(
        #[inline(always)]
        || {
            let grid = Grid::covering(row, -128.0, 127.0);
            for (code, &value) in codes.iter_mut().zip(row) {
                *code = grid.code(value);
            }
            [grid.zero, grid.scale]
        },
    )
}

/// As [`int8`], with two unsigned 4-bit codes a byte, the even element in the low half.
pub fn int4(row: &[f32], codes: &mut [u8]) -> [f32; 2] {
    Level::current().vectorize(
        #[inline(always)]
        || {
            let grid = Grid::covering(row, 0.0, 15.0);
            for (code, &[even, odd]) in codes.iter_mut().zip(row.as_chunks().0) {
                *code = grid.code(even) | grid.code(odd) << 4;
            }
            [grid.zero, grid.scale]
        },
    )
}

struct Grid {
    zero: f32,
    scale: f32,
    lowest: f32,
    highest: f32,
}

impl Grid {
    #[inline(always)]
    fn covering(row: &[f32], lowest: f32, highest: f32) -> Self {
        let (mut min, mut max) = (f32::INFINITY, f32::NEG_INFINITY);
        for &value in row {
            (min, max) = (min.min(value), max.max(value));
        }
        let least = (min.abs().max(max.abs()) * LEAST_RELATIVE_SCALE).max(LEAST_SCALE);
        let scale = ((max - min) / (highest - lowest)).max(least);
        Self { zero: lowest - (min / scale).round_ties_even(), scale, lowest, highest }
    }

    #[inline(always)]
    fn code(&self, value: f32) -> u8 {
        let code = (value / self.scale).round_ties_even() + self.zero;
        (code.max(self.lowest).min(self.highest) + TO_LOW_BITS).to_bits() as u8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The row after each integer quantiser, with that quantiser's step.
    fn round_trips(row: &[f32; 16]) -> [(Vec<f32>, f32); 2] {
        let (mut bytes, mut nibbles) = ([0; 16], [0; 8]);
        let (wide, narrow) = (int8(row, &mut bytes), int4(row, &mut nibbles));
        let wide_codes = bytes.map(|byte| f32::from(byte as i8)).to_vec();
        let narrow_codes = nibbles.iter().flat_map(|byte| [byte & 15, byte >> 4]).map(f32::from).collect();
        [(wide_codes, wide), (narrow_codes, narrow)]
            .map(|(codes, [zero, scale])| (codes.iter().map(|code| (code - zero) * scale).collect(), scale))
    }

    #[test]
    fn integers_come_back_within_half_a_step() {
        let mut rng = fastrand::Rng::with_seed(2);
        for (centre, spread) in [(0.0, 1.0), (50.0, 1.0), (-3.0, 0.0), (1e-9, 1e-9), (0.0, 1e30)] {
            let row = [(); 16].map(|()| centre + spread * (rng.f32() - 0.5));
            for ((back, step), levels) in round_trips(&row).into_iter().zip([255.0, 15.0]) {
                assert!(step <= (spread / levels).max(centre.abs() / 65000.0));
                assert!(back.iter().zip(row).all(|(back, value)| (back - value).abs() <= 0.51 * step));
            }
        }
    }

    #[test]
    fn zeros_stay_zeros_and_fp8_saturates() {
        assert!(round_trips(&[0.0; 16]).iter().all(|(back, _)| back == &[0.0; 16]));
        let mut codes = [0; 3];
        fp8(&[1000.0, -1.0, 0.0], 0.5, &mut codes);
        assert_eq!(codes.map(|code| F8E4M3(code).to_f32()), [448.0, -2.0, 0.0]);
    }
}
