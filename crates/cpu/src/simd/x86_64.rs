//! Holding a level's token proves that the machine has its instructions, which is what each intrinsic needs.

use std::arch::x86_64::*;

use fearless_simd::prelude::*;
use fearless_simd::{Avx2, Avx512, Sse2, f32x4, f32x8, f32x16, i16x8, i16x16, i16x32, i32x4, i32x8, i32x16};
use fearless_simd::{u16x8, u16x16, u16x32, u32x4};

use super::Lanes;

/// Within each 128 bits, lane `i` of the result is the sum of those lanes of vector `i`, from vector `$first` on.
macro_rules! sum_fours {
    ($vectors:ident, $first:literal, $lanes:literal, $load:ident, $add:ident, $low:ident, $high:ident, $shuffle:ident) => {{
        let start = $vectors[$first * $lanes..][..4 * $lanes].as_ptr();
        let (a, b) = ($load(start), $load(start.add($lanes)));
        let (c, d) = ($load(start.add(2 * $lanes)), $load(start.add(3 * $lanes)));
        let (ab, cd) = ($add($low(a, b), $high(a, b)), $add($low(c, d), $high(c, d)));
        $add($shuffle::<0b01_00_01_00>(ab, cd), $shuffle::<0b11_10_11_10>(ab, cd))
    }};
}

impl Lanes for Avx512 {
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn widen_f16(self, bits: u16x32<Self>) -> [f32x16<Self>; 2] {
        let (low, high) = bits.split();
        // SAFETY: the token.
        unsafe { [_mm512_cvtph_ps(low.into()).simd_into(self), _mm512_cvtph_ps(high.into()).simd_into(self)] }
    }

    #[inline(always)]
    fn sum_each(self, vectors: &[f32]) -> f32x16<Self> {
        macro_rules! fours {
            ($first:literal) => {
                sum_fours!(
                    vectors,
                    $first,
                    16,
                    _mm512_loadu_ps,
                    _mm512_add_ps,
                    _mm512_unpacklo_ps,
                    _mm512_unpackhi_ps,
                    _mm512_shuffle_ps
                )
            };
        }
        macro_rules! add_quarters_in_pairs {
            ($a:expr, $b:expr) => {{
                let (a, b) = ($a, $b);
                _mm512_add_ps(
                    _mm512_shuffle_f32x4::<0b10_00_10_00>(a, b),
                    _mm512_shuffle_f32x4::<0b11_01_11_01>(a, b),
                )
            }};
        }
        // SAFETY: the token, and the loads are bounds-checked.
        unsafe {
            let (low, high) =
                (add_quarters_in_pairs!(fours!(0), fours!(4)), add_quarters_in_pairs!(fours!(8), fours!(12)));
            add_quarters_in_pairs!(low, high).simd_into(self)
        }
    }

    #[inline(always)]
    unsafe fn load_i8_as_i16(self, source: *const u8) -> i16x32<Self> {
        // SAFETY: the token, and the caller's 32 bytes.
        unsafe { _mm512_cvtepi8_epi16(_mm256_loadu_si256(source.cast())).simd_into(self) }
    }

    #[inline(always)]
    unsafe fn load_i8(self, source: *const u8) -> [i32x16<Self>; 2] {
        // SAFETY: the token, and the caller's 32 bytes.
        unsafe {
            let (low, high) = (_mm_loadu_si128(source.cast()), _mm_loadu_si128(source.add(16).cast()));
            [_mm512_cvtepi8_epi32(low).simd_into(self), _mm512_cvtepi8_epi32(high).simd_into(self)]
        }
    }

    #[inline(always)]
    unsafe fn load_u4(self, source: *const u8) -> [i32x16<Self>; 2] {
        // SAFETY: the token, and the caller's 16 bytes.
        unsafe {
            let first_bits = _mm512_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28, 32, 36, 40, 44, 48, 52, 56, 60);
            let low = _mm512_set1_epi64(source.cast::<i64>().read_unaligned());
            let high = _mm512_set1_epi64(source.add(8).cast::<i64>().read_unaligned());
            [
                i32x16::simd_from(self, _mm512_multishift_epi64_epi8(first_bits, low)) & 15,
                i32x16::simd_from(self, _mm512_multishift_epi64_epi8(first_bits, high)) & 15,
            ]
        }
    }
}

impl Lanes for Avx2 {
    const REGISTERS: usize = 16;

    #[inline(always)]
    fn widen_f16(self, bits: u16x16<Self>) -> [f32x8<Self>; 2] {
        let (low, high) = bits.split();
        // SAFETY: the token.
        unsafe { [_mm256_cvtph_ps(low.into()).simd_into(self), _mm256_cvtph_ps(high.into()).simd_into(self)] }
    }

    #[inline(always)]
    fn sum_each(self, vectors: &[f32]) -> f32x8<Self> {
        macro_rules! fours {
            ($first:literal) => {
                sum_fours!(
                    vectors,
                    $first,
                    8,
                    _mm256_loadu_ps,
                    _mm256_add_ps,
                    _mm256_unpacklo_ps,
                    _mm256_unpackhi_ps,
                    _mm256_shuffle_ps
                )
            };
        }
        // SAFETY: the token, and the loads are bounds-checked.
        unsafe {
            let (low, high) = (fours!(0), fours!(4));
            _mm256_add_ps(_mm256_blend_ps::<0xf0>(low, high), _mm256_permute2f128_ps::<0x21>(low, high))
                .simd_into(self)
        }
    }

    #[inline(always)]
    unsafe fn load_i8_as_i16(self, source: *const u8) -> i16x16<Self> {
        // SAFETY: the token, and the caller's 16 bytes.
        unsafe { _mm256_cvtepi8_epi16(_mm_loadu_si128(source.cast())).simd_into(self) }
    }

    #[inline(always)]
    unsafe fn load_i8(self, source: *const u8) -> [i32x8<Self>; 2] {
        // SAFETY: the token, and the caller's 16 bytes.
        unsafe {
            let (low, high) = (_mm_loadl_epi64(source.cast()), _mm_loadl_epi64(source.add(8).cast()));
            [_mm256_cvtepi8_epi32(low).simd_into(self), _mm256_cvtepi8_epi32(high).simd_into(self)]
        }
    }

    #[inline(always)]
    unsafe fn load_u4(self, source: *const u8) -> [i32x8<Self>; 2] {
        let first_bits = i32x8::simd_from(self, [0, 4, 8, 12, 16, 20, 24, 28]);
        // SAFETY: the caller's 8 bytes.
        let (low, high) =
            unsafe { (source.cast::<i32>().read_unaligned(), source.add(4).cast::<i32>().read_unaligned()) };
        [(i32x8::splat(self, low) >> first_bits) & 15, (i32x8::splat(self, high) >> first_bits) & 15]
    }
}

impl Lanes for Sse2 {
    const REGISTERS: usize = 16;

    #[inline(always)]
    fn widen_f16(self, bits: u16x8<Self>) -> [f32x4<Self>; 2] {
        let (low, high) = bits.widen();
        [f16_by_arithmetic(low), f16_by_arithmetic(high)]
    }

    #[inline(always)]
    fn sum_each(self, vectors: &[f32]) -> f32x4<Self> {
        // SAFETY: the token, and the loads are bounds-checked.
        unsafe {
            sum_fours!(
                vectors,
                0,
                4,
                _mm_loadu_ps,
                _mm_add_ps,
                _mm_unpacklo_ps,
                _mm_unpackhi_ps,
                _mm_shuffle_ps
            )
        }
        .simd_into(self)
    }

    #[inline(always)]
    unsafe fn load_i8_as_i16(self, source: *const u8) -> i16x8<Self> {
        // SAFETY: the token, and the caller's 8 bytes.
        unsafe {
            let bytes = _mm_loadl_epi64(source.cast());
            i16x8::simd_from(self, _mm_unpacklo_epi8(bytes, bytes)) >> 8
        }
    }

    #[inline(always)]
    unsafe fn load_u4(self, source: *const u8) -> [i32x4<Self>; 2] {
        // SAFETY: the token, and the caller's 4 bytes.
        let codes = unsafe {
            let bytes = _mm_cvtsi32_si128(source.cast::<i32>().read_unaligned());
            _mm_unpacklo_epi8(_mm_unpacklo_epi8(bytes, _mm_srli_epi16::<4>(bytes)), _mm_setzero_si128())
        };
        (i16x8::simd_from(self, codes) & 15).widen().into()
    }
}

#[inline(always)]
fn f16_by_arithmetic(bits: u32x4<Sse2>) -> f32x4<Sse2> {
    let magnitude = bits & 0x7fff;
    let normal = (magnitude << 13) + ((127 - 15) << 23);
    let subnormal = (magnitude.cast_signed().to_float::<f32x4<Sse2>>() / (1 << 24) as f32).to_bits();
    let finite = magnitude.simd_lt(0x0400).select(subnormal, normal);
    let value = magnitude.simd_lt(0x7c00).select(finite, normal | 0x7f80_0000);
    f32x4::from_bits(value | ((bits & 0x8000) << 16))
}
