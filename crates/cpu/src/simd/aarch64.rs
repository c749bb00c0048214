//! NEON is part of AArch64, which is what each intrinsic needs.

use std::arch::aarch64::*;

use fearless_simd::prelude::*;
use fearless_simd::{Neon, f32x4, i16x8, i32x4, u16x8};

use super::Lanes;

impl Lanes for Neon {
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn widen_f16(self, bits: u16x8<Self>) -> [f32x4<Self>; 2] {
        // SAFETY: the token.
        unsafe {
            let low = vreinterpret_f16_u16(vget_low_u16(bits.into()));
            let high = vreinterpret_f16_u16(vget_high_u16(bits.into()));
            [vcvt_f32_f16(low).simd_into(self), vcvt_f32_f16(high).simd_into(self)]
        }
    }

    #[inline(always)]
    fn sum_each(self, vectors: &[f32]) -> f32x4<Self> {
        // SAFETY: the token, and the load is bounds-checked.
        unsafe {
            let float32x4x4_t(a, b, c, d) = vld1q_f32_x4(vectors[..16].as_ptr());
            vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)).simd_into(self)
        }
    }

    #[inline(always)]
    unsafe fn load_i8_as_i16(self, source: *const u8) -> i16x8<Self> {
        // SAFETY: the token, and the caller's 8 bytes.
        unsafe { vmovl_s8(vld1_s8(source.cast())).simd_into(self) }
    }

    #[inline(always)]
    unsafe fn load_u4(self, source: *const u8) -> [i32x4<Self>; 2] {
        // SAFETY: the caller's 4 bytes.
        let codes = i32x4::splat(self, unsafe { source.cast::<i32>().read_unaligned() });
        [
            (codes >> i32x4::simd_from(self, [0, 4, 8, 12])) & 15,
            (codes >> i32x4::simd_from(self, [16, 20, 24, 28])) & 15,
        ]
    }
}
