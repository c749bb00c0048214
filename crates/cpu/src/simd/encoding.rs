//! Stored elements as f32 vectors, for loops that widen as they read.

use fearless_simd::prelude::*;

use super::{Lanes, load};

/// A way of storing elements.
pub trait Encoding: 'static {
    /// The size of an element.
    const BITS: usize;
    /// What a loaded number must be multiplied by to be the stored one.
    const UNIT: f32 = 1.0;
    /// Whether elements are integer codes, which have a zero point.
    const INTEGER: bool = false;
    /// Whether a load gives the even elements and then the odd, which saves shuffles, rather than all in order.
    const EVENS_FIRST: bool = false;

    /// Loads two vectors, exactly.
    ///
    /// # Safety
    /// `source` must be valid to read for `2 * S::LANES` elements. It needs no alignment.
    unsafe fn load<S: Lanes>(simd: S, source: *const u8) -> [S::f32s; 2];
}

/// IEEE single precision.
pub enum F32 {}
/// IEEE half precision.
pub enum F16 {}
/// bfloat16.
pub enum Bf16 {}
/// e4m3.
pub enum Fp8 {}
/// Signed bytes.
pub enum Int8 {}
/// Unsigned 4-bit codes, the even element in the low half of a byte.
pub enum Int4 {}

impl Encoding for F32 {
    const BITS: usize = 32;

    #[inline(always)]
    unsafe fn load<S: Lanes>(simd: S, source: *const u8) -> [S::f32s; 2] {
        // SAFETY: the caller's promise.
        unsafe { [load(simd, source.cast()), load(simd, source.cast::<f32>().add(S::LANES))] }
    }
}

impl Encoding for F16 {
    const BITS: usize = 16;

    #[inline(always)]
    unsafe fn load<S: Lanes>(simd: S, source: *const u8) -> [S::f32s; 2] {
        // SAFETY: the caller's promise.
        simd.widen_f16(unsafe { load(simd, source.cast()) })
    }
}

impl Encoding for Bf16 {
    const BITS: usize = 16;
    const EVENS_FIRST: bool = true;

    #[inline(always)]
    unsafe fn load<S: Lanes>(simd: S, source: *const u8) -> [S::f32s; 2] {
        // SAFETY: the caller's promise.
        let pairs: S::u32s = unsafe { load(simd, source.cast()) };
        [(pairs << 16).bitcast(), (pairs & 0xffff_0000).bitcast()]
    }
}

impl Encoding for Fp8 {
    const BITS: usize = 8;
    /// Codes are read as f16, whose exponent bias is greater by 8.
    const UNIT: f32 = 256.0;

    #[inline(always)]
    unsafe fn load<S: Lanes>(simd: S, source: *const u8) -> [S::f32s; 2] {
        // SAFETY: the caller's promise.
        let bits = (unsafe { simd.load_i8_as_i16(source) } << 7).cast_unsigned();
        // Bit 14 copies the sign, and must be set for NaN alone: the one code from which adding 1 carries into it.
        simd.widen_f16(bits ^ ((bits + 0x80) & 0x4000))
    }
}

impl Encoding for Int8 {
    const BITS: usize = 8;
    const INTEGER: bool = true;

    #[inline(always)]
    unsafe fn load<S: Lanes>(simd: S, source: *const u8) -> [S::f32s; 2] {
        // SAFETY: the caller's promise.
        let [low, high] = unsafe { simd.load_i8(source) };
        [low.to_float(), high.to_float()]
    }
}

impl Encoding for Int4 {
    const BITS: usize = 4;
    const INTEGER: bool = true;

    #[inline(always)]
    unsafe fn load<S: Lanes>(simd: S, source: *const u8) -> [S::f32s; 2] {
        // SAFETY: the caller's promise.
        let [low, high] = unsafe { simd.load_u4(source) };
        [low.to_float(), high.to_float()]
    }
}
