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

/// Stores the nearest value of `dtype`, with ties to even. fp8 saturates.
pub fn encode(dtype: DType, value: f64, bytes: &mut [u8]) {
    match dtype {
        DType::F32 => bytes.copy_from_slice(&(value as f32).to_le_bytes()),
        DType::F16 => bytes.copy_from_slice(&f16::from_f32(value as f32).to_le_bytes()),
        DType::BF16 => bytes.copy_from_slice(&bf16::from_f32(value as f32).to_le_bytes()),
        DType::F8E4M3 => bytes[0] = nearest_fp8(value as f32),
        DType::I8 | DType::U8 | DType::I32 | DType::I64 => {
            bytes.copy_from_slice(&(value as i64).to_le_bytes()[..dtype.size()]);
        }
    }
}

/// The value of the element that `bytes` starts with.
pub fn decode(dtype: DType, bytes: &[u8]) -> f64 {
    fn first<const N: usize>(bytes: &[u8]) -> [u8; N] {
        std::array::from_fn(|index| bytes[index])
    }
    match dtype {
        DType::F32 => f32::from_le_bytes(first(bytes)).into(),
        DType::F16 => f16::from_le_bytes(first(bytes)).to_f32().into(),
        DType::BF16 => bf16::from_le_bytes(first(bytes)).to_f32().into(),
        DType::F8E4M3 => {
            let magnitude = FP8_VALUES.get(usize::from(bytes[0] & 0x7f)).map_or(f64::NAN, |&v| v.into());
            if bytes[0] < 0x80 { magnitude } else { -magnitude }
        }
        DType::I8 => (bytes[0] as i8).into(),
        DType::U8 => bytes[0].into(),
        DType::I32 => i32::from_le_bytes(first(bytes)).into(),
        DType::I64 => i64::from_le_bytes(first(bytes)) as f64,
    }
}

/// Rounds each value to the nearest of `dtype`.
pub fn round_to(dtype: DType, values: &mut [f32]) {
    let mut bytes = [0; 8];
    for value in values {
        encode(dtype, (*value).into(), &mut bytes[..dtype.size()]);
        *value = decode(dtype, &bytes) as f32;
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
