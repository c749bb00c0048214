//! The arithmetic of `mma` and `wgmma`: a 16 x 16 matrix times 16 x 8 ones, from and to fragments.

use super::minifloat::Minifloat;
use crate::machine::lanes::Lanes;

/// The even and the odd columns of each of A's four fragments.
pub struct Left([[[f32; 32]; 2]; 4]);

impl Left {
    #[inline(always)]
    pub fn new<H: Minifloat>(fragments: [&Lanes; 4]) -> Self {
        #[cfg(target_arch = "x86_64")]
        if crate::machine::lanes::has_avx2() {
            // SAFETY: the processor has the features.
            return unsafe { avx2::left::<H>(fragments) };
        }
        Self::portable::<H>(fragments)
    }

    fn portable<H: Minifloat>(fragments: [&Lanes; 4]) -> Self {
        Self(fragments.map(|fragment| [0, 16].map(|shift| fragment.0.map(|pair| H::widen(pair >> shift)))))
    }

    /// Adds the product with B, whose fragments hold a column in each row, to `mma`'s four accumulators.
    #[inline(always)]
    pub fn accumulate<H: Minifloat>(&self, b: [&Lanes; 2], sums: &mut [Lanes; 4]) {
        #[cfg(target_arch = "x86_64")]
        if crate::machine::lanes::has_avx2() {
            // SAFETY: the processor has the features.
            return unsafe { avx2::accumulate::<H>(self, b, sums) };
        }
        self.accumulate_portably::<H>(b, sums);
    }

    #[inline(never)]
    fn accumulate_portably<H: Minifloat>(&self, b: [&Lanes; 2], sums: &mut [Lanes; 4]) {
        let mut rows = [[0f32; 8]; 16];
        for k in 0..16 {
            let (fragment, pair, odd) = (k / 8, k % 8 / 2, k % 2);
            let b: [f32; 8] =
                std::array::from_fn(|column| H::widen(b[fragment].0[4 * column + pair] >> (16 * odd)));
            for (row, sums) in rows.iter_mut().enumerate() {
                let a = self.0[2 * fragment + row / 8][odd][row % 8 * 4 + pair];
                // A product of halves is exact, so this is the fused result too.
                sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
            }
        }
        for (index, sums) in sums.iter_mut().enumerate() {
            for (lane, sum) in sums.0.iter_mut().enumerate() {
                *sum = (f32::from_bits(*sum) + rows[index / 2 * 8 + lane / 4][lane % 4 * 2 + index % 2])
                    .to_bits();
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Lanes, Left, Minifloat};

    #[inline(always)]
    fn vectors(lanes: &Lanes) -> [__m256i; 4] {
        // SAFETY: both are 128 bytes of plain integers.
        unsafe { transmute(lanes.0) }
    }

    /// The low and the high halves of eight pairs.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn widen<H: Minifloat>(pairs: __m256i) -> [__m256; 2] {
        if H::MANTISSA == super::super::minifloat::Bf16::MANTISSA {
            let high = _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff));
            return [_mm256_castsi256_ps(_mm256_slli_epi32::<16>(pairs)), _mm256_castsi256_ps(high)];
        }
        let lows_first =
            _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
        let sorted = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_shuffle_epi8(pairs, lows_first));
        [
            _mm256_cvtph_ps(_mm256_castsi256_si128(sorted)),
            _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(sorted)),
        ]
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn left<H: Minifloat>(fragments: [&Lanes; 4]) -> Left {
        let mut columns = [[[_mm256_setzero_ps(); 4]; 2]; 4];
        for (columns, fragment) in columns.iter_mut().zip(fragments) {
            for (index, pairs) in vectors(fragment).into_iter().enumerate() {
                [columns[0][index], columns[1][index]] = widen::<H>(pairs);
            }
        }
        // SAFETY: both are 256 floats.
        Left(unsafe { transmute::<[[[__m256; 4]; 2]; 4], [[[f32; 32]; 2]; 4]>(columns) })
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn accumulate<H: Minifloat>(a: &Left, b: [&Lanes; 2], sums: &mut [Lanes; 4]) {
        // Each row of B as its even columns and then its odd ones, which is how accumulators hold them.
        let mut b_rows = [[[_mm256_setzero_ps(); 2]; 4]; 2];
        for (rows, fragment) in b_rows.iter_mut().zip(b) {
            let [v0, v1, v2, v3] = vectors(fragment);
            let low = [_mm256_unpacklo_epi32(v0, v1), _mm256_unpacklo_epi32(v2, v3)];
            let high = [_mm256_unpackhi_epi32(v0, v1), _mm256_unpackhi_epi32(v2, v3)];
            for (rows, [x, y]) in rows.chunks_mut(2).zip([low, high]) {
                (rows[0], rows[1]) =
                    (widen::<H>(_mm256_unpacklo_epi64(x, y)), widen::<H>(_mm256_unpackhi_epi64(x, y)));
            }
        }
        for half in 0..2 {
            let mut rows = [_mm256_setzero_ps(); 8];
            for (fragment, b_rows) in b_rows.iter().enumerate() {
                for (k, &b) in b_rows.as_flattened().iter().enumerate() {
                    let a = &a.0[2 * fragment + half][k % 2];
                    for (row, sum) in rows.iter_mut().enumerate() {
                        *sum = _mm256_fmadd_ps(_mm256_set1_ps(a[4 * row + k / 2]), b, *sum);
                    }
                }
            }
            for (odd, sum) in sums[2 * half..][..2].iter_mut().enumerate() {
                let mut totals = vectors(sum);
                for (total, rows) in totals.iter_mut().zip(rows.chunks(2)) {
                    let product = match odd {
                        0 => _mm256_permute2f128_ps::<0x20>(rows[0], rows[1]),
                        _ => _mm256_permute2f128_ps::<0x31>(rows[0], rows[1]),
                    };
                    *total = _mm256_castps_si256(_mm256_add_ps(_mm256_castsi256_ps(*total), product));
                }
                // SAFETY: both are 128 bytes of plain integers.
                sum.0 = unsafe { transmute::<[__m256i; 4], [u32; 32]>(totals) };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::minifloat::{Bf16, F16};
    use super::*;

    fn compare<H: Minifloat>() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut half = || H::narrow(rng.f32() * 4.0 - 2.0);
        let [a0, a1, a2, a3, b0, b1, start] = [(); 7].map(|()| Lanes::from_fn(|_| half() | half() << 16));
        let (mut chosen, mut portable) = ([start; 4], [start; 4]);
        Left::new::<H>([&a0, &a1, &a2, &a3]).accumulate::<H>([&b0, &b1], &mut chosen);
        Left::portable::<H>([&a0, &a1, &a2, &a3]).accumulate_portably::<H>([&b0, &b1], &mut portable);
        assert_eq!(chosen.map(|sums| sums.0), portable.map(|sums| sums.0));
    }

    #[test]
    fn every_host_gives_the_same_bits() {
        compare::<F16>();
        compare::<Bf16>();
    }
}
