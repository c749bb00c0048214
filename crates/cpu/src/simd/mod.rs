//! Vector code for any [`Level`](crate::Level): `fearless_simd`, and the few operations that it lacks.

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod encoding;
mod math;
#[cfg(target_arch = "x86_64")]
mod x86_64;

pub use encoding::{Bf16, Encoding, F16, F32, Fp8, Int4, Int8};
use fearless_simd::prelude::*;
pub use fearless_simd::{f32x16, prelude};
pub use math::{exp, tanh};

/// The most f32 lanes at any level.
pub const MAX_LANES: usize = 16;
/// Bytes in a cache line.
pub const LINE: usize = 64;

/// A SIMD level, with what each architecture does its own way.
///
/// Each load reads two vectors' worth of elements from any alignment, and is unsafe because they must be there.
pub trait Lanes: Simd {
    /// f32 lanes in a vector.
    const LANES: usize = Self::f32s::LEN;
    /// Vector registers.
    const REGISTERS: usize;

    /// Widens f16 bit patterns, in order.
    fn widen_f16(self, bits: Self::u16s) -> [Self::f32s; 2];

    /// Takes as many vectors, end to end, as there are lanes. Lane `i` of the result is the sum of vector `i`.
    fn sum_each(self, vectors: &[f32]) -> Self::f32s;

    /// Loads signed bytes into 16-bit lanes.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn load_i8_as_i16(self, source: *const u8) -> Self::i16s;

    /// Loads signed bytes into 32-bit lanes.
    ///
    /// # Safety
    /// See the trait.
    #[inline(always)]
    unsafe fn load_i8(self, source: *const u8) -> [Self::i32s; 2] {
        // SAFETY: the caller's promise.
        unsafe { self.load_i8_as_i16(source) }.widen().into()
    }

    /// Loads unsigned 4-bit codes, low half first, into 32-bit lanes.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn load_u4(self, source: *const u8) -> [Self::i32s; 2];
}

/// Loads a vector from any alignment.
///
/// # Safety
/// `source` must be valid to read for a whole vector.
#[inline(always)]
pub unsafe fn load<S: Simd, V: SimdBase<S>>(simd: S, source: *const V::Element) -> V {
    // SAFETY: the caller's promise; `V::Array` is an array of the vector's elements.
    V::load_array(simd, unsafe { source.cast::<V::Array>().read_unaligned() })
}

/// Stores a vector at any alignment.
///
/// # Safety
/// `target` must be valid to write for a whole vector.
#[inline(always)]
pub unsafe fn store<S: Simd, V: SimdBase<S>>(vector: V, target: *mut V::Element) {
    // SAFETY: as in `load`.
    unsafe { target.cast::<V::Array>().write_unaligned(vector.to_array()) }
}

/// Asks for the line at `address` to be brought to the second-level cache. Any address is harmless.
#[inline(always)]
pub fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch cannot fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch cannot fault, and changes nothing.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
