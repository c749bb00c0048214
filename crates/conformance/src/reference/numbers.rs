//! Number formats. A cache of dtype `U8` holds 4-bit codes.

use std::sync::LazyLock;

use warpcell::{DType, bf16, f16};

/// The value of each non-negative, finite e4m3 code.
static FP8_VALUES: LazyLock<[f32; 127]> = LazyLock::new(|| {
    std::array::from_fn(|code| match (code as i32 / 8, (code % 8) as f32 / 8.0) {
        (0, fraction) => fraction * 2f32.powi(-6),
        (exponent, fraction) => (1.0 + fraction) * 2f32.powi(exponent - 7),
    })
});

fn nearest_fp8(value: f32) -> u8 {
    let (values, magnitude) = (&*FP8_VALUES, value.abs());
    let above = values.partition_point(|&code| code < magnitude).clamp(1, values.len() - 1);
    let middle = (values[above - 1] + values[above]) / 2.0;
    let up = magnitude > middle || (magnitude == middle && above % 2 == 0);
    (above - usize::from(!up)) as u8 | if value.is_sign_negative() { 0x80 } else { 0 }
}

/// Stores the nearest values of `dtype` end to end, with ties to even. fp8 saturates.
pub fn encode(dtype: DType, values: impl IntoIterator<Item = f64>, bytes: &mut [u8]) {
    fn fill<const N: usize>(bytes: &mut [u8], elements: impl Iterator<Item = [u8; N]>) {
        bytes.as_chunks_mut().0.iter_mut().zip(elements).for_each(|(bytes, element)| *bytes = element);
    }
    let values = values.into_iter();
    match dtype {
        DType::F32 => fill(bytes, values.map(|value| (value as f32).to_le_bytes())),
        DType::F16 => fill(bytes, values.map(|value| f16::from_f32(value as f32).to_le_bytes())),
        DType::BF16 => fill(bytes, values.map(|value| bf16::from_f32(value as f32).to_le_bytes())),
        DType::F8E4M3 => fill(bytes, values.map(|value| [nearest_fp8(value as f32)])),
        DType::I8 | DType::U8 => fill(bytes, values.map(|value| [value as i32 as u8])),
        DType::I32 => fill(bytes, values.map(|value| (value as i32).to_le_bytes())),
        DType::I64 => fill(bytes, values.map(|value| (value as i64).to_le_bytes())),
    }
}

/// Adds the values of the elements in `bytes` to `values`.
pub fn decode(dtype: DType, bytes: &[u8], values: &mut Vec<f64>) {
    fn elements<const N: usize>(bytes: &[u8]) -> impl Iterator<Item = [u8; N]> {
        bytes.as_chunks().0.iter().copied()
    }
    let fp8 = |[code]: [u8; 1]| {
        let magnitude = FP8_VALUES.get(usize::from(code & 0x7f)).map_or(f64::NAN, |&value| value.into());
        magnitude.copysign((code as i8).into())
    };
    match dtype {
        DType::F32 => values.extend(elements(bytes).map(f32::from_le_bytes).map(f64::from)),
        DType::F16 => {
            values.extend(elements(bytes).map(|bytes| f64::from(f16::from_le_bytes(bytes).to_f32())))
        }
        DType::BF16 => {
            values.extend(elements(bytes).map(|bytes| f64::from(bf16::from_le_bytes(bytes).to_f32())))
        }
        DType::F8E4M3 => values.extend(elements(bytes).map(fp8)),
        DType::I8 => values.extend(elements(bytes).map(i8::from_le_bytes).map(f64::from)),
        DType::U8 => values.extend(elements(bytes).map(u8::from_le_bytes).map(f64::from)),
        DType::I32 => values.extend(elements(bytes).map(i32::from_le_bytes).map(f64::from)),
        DType::I64 => values.extend(elements(bytes).map(|bytes| i64::from_le_bytes(bytes) as f64)),
    }
}

/// Rounds each value to the nearest of a float `dtype`.
pub fn round_to(dtype: DType, values: &mut [f32]) {
    match dtype {
        DType::F16 => values.iter_mut().for_each(|value| *value = f16::from_f32(*value).to_f32()),
        DType::BF16 => values.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32()),
        _ => {}
    }
}

/// Whether a cache of this dtype holds codes rather than values.
pub fn is_quantised(dtype: DType) -> bool {
    dtype.size() == 1
}

/// Whether a cache of this dtype has a zero and a scale for each row.
pub fn is_integer(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::U8)
}

/// The bytes of `dim` elements in a cache.
pub fn row_bytes(dtype: DType, dim: usize) -> usize {
    if dtype == DType::U8 { dim / 2 } else { dim * dtype.size() }
}

/// What users call a cache of this dtype.
pub fn cache_name(dtype: DType) -> &'static str {
    if dtype == DType::U8 { "int4" } else { dtype.name() }
}
