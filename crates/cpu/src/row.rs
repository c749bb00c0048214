//! Rows of floats: reading, writing, rounding and rotating them.

use std::slice;

use half::slice::HalfFloatSliceExt;
use warpcell_core::{bf16, f16};

/// How a row of floats is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Float {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
}

impl Float {
    /// Widens the row at `source` into `row`.
    ///
    /// # Safety
    /// `source` must be aligned, and valid to read for `row.len()` elements of this type.
    pub unsafe fn read(self, source: *const u8, row: &mut [f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::F32 => row.copy_from_slice(slice::from_raw_parts(source.cast(), row.len())),
                Self::F16 => slice::from_raw_parts(source.cast::<f16>(), row.len()).convert_to_f32_slice(row),
                Self::Bf16 => {
                    slice::from_raw_parts(source.cast::<bf16>(), row.len()).convert_to_f32_slice(row)
                }
            }
        }
    }

    /// Rounds `row` to nearest even, into the row at `target`.
    ///
    /// # Safety
    /// `target` must be aligned, and the caller's alone to write for `row.len()` elements of this type.
    pub unsafe fn write(self, row: &[f32], target: *mut u8) {
        let len = row.len();
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::F32 => slice::from_raw_parts_mut(target.cast(), len).copy_from_slice(row),
                Self::F16 => slice::from_raw_parts_mut(target.cast::<f16>(), len).convert_from_f32_slice(row),
                Self::Bf16 => {
                    slice::from_raw_parts_mut(target.cast::<bf16>(), len).convert_from_f32_slice(row)
                }
            }
        }
    }

    /// Rounds each element as storing it would.
    pub fn round(self, row: &mut [f32]) {
        let mut stored = [0f32; 64];
        for part in row.chunks_mut(stored.len()) {
            // SAFETY: `stored` has room and alignment for `part` in the widest type.
            unsafe {
                self.write(part, stored.as_mut_ptr().cast());
                self.read(stored.as_ptr().cast(), part);
            }
        }
    }
}

/// Rotary position embedding of all of `row`. `cos_sin` is as long: each pair's cosine, then each pair's sine.
///
/// Pairs are neighbours if `interleaved`, and otherwise half a row apart. Each product is rounded, as on the GPU.
pub fn rotate(row: &mut [f32], cos_sin: &[f32], interleaved: bool) {
    assert_eq!(row.len(), cos_sin.len());
    let (cos, sin) = cos_sin.split_at(row.len() / 2);
    let angles = cos.iter().zip(sin);
    let turn = |a: &mut f32, b: &mut f32, (cos, sin): (&f32, &f32)| {
        (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
    };
    if interleaved {
        row.as_chunks_mut().0.iter_mut().zip(angles).for_each(|([a, b], angle)| turn(a, b, angle));
    } else {
        let (first, second) = row.split_at_mut(cos.len());
        first.iter_mut().zip(second).zip(angles).for_each(|((a, b), angle)| turn(a, b, angle));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_breaks_ties_to_even() {
        for (float, step) in [(Float::F16, 2f32.powi(-10)), (Float::Bf16, 2f32.powi(-7))] {
            let mut row = [1.0 + step / 2.0, 1.0 + 1.5 * step, -1.0 - 0.75 * step].repeat(25);
            float.round(&mut row);
            assert_eq!(row, [1.0, 1.0 + 2.0 * step, -1.0 - step].repeat(25));
        }
    }

    #[test]
    fn rotation_pairs_columns_as_asked() {
        let quarter_then_half_turn = [0.0, -1.0, 1.0, 0.0];
        for (interleaved, expected) in [(true, [-2.0, 1.0, -3.0, -4.0]), (false, [-3.0, -2.0, 1.0, -4.0])] {
            let mut row = [1.0, 2.0, 3.0, 4.0];
            rotate(&mut row, &quarter_then_half_turn, interleaved);
            assert_eq!(row, expected);
        }
    }
}
