use std::fmt;

use crate::{F8E4M3, bf16, f16};

/// The type of a tensor's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// 8-bit float with 4 exponent bits and no infinities; PyTorch's `float8_e4m3fn`.
    F8E4M3,
    /// Signed byte.
    I8,
    /// Unsigned byte. In a KV cache it holds two 4-bit codes.
    U8,
    /// Signed 32-bit integer.
    I32,
    /// Signed 64-bit integer.
    I64,
}

impl DType {
    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::F8E4M3 | Self::I8 | Self::U8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// The name used in messages and reports.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F8E4M3 => "fp8",
            Self::I8 => "int8",
            Self::U8 => "uint8",
            Self::I32 => "int32",
            Self::I64 => "int64",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A Rust type that tensors can hold.
///
/// # Safety
/// The type must be `DTYPE.size()` bytes with no padding, and every bit pattern must be a value.
pub unsafe trait Element: Copy + Default + Send + Sync + 'static {
    /// The matching run-time type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),+) => {$(
        // SAFETY: each is a plain number, or a transparent wrapper of one, of its dtype's size.
        unsafe impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(f32 => F32, f16 => F16, bf16 => BF16, F8E4M3 => F8E4M3, i8 => I8, u8 => U8, i32 => I32, i64 => I64);
