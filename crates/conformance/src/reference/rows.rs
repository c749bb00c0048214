use warpcell::DType;

use super::{decode, encode, is_integer, row_bytes};

/// Keys or values as a cache stores them, one row for each token and head.
#[derive(Debug, Clone)]
pub struct Rows {
    dtype: DType,
    dim: usize,
    /// The rows' bytes, end to end.
    pub codes: Vec<u8>,
    /// For integer caches, the bytes of each row's f32 `(zero, scale)`.
    pub pairs: Vec<u8>,
}

impl Rows {
    /// No rows yet.
    pub fn new(dtype: DType, dim: usize) -> Self {
        Self { dtype, dim, codes: Vec::new(), pairs: Vec::new() }
    }

    /// Quantises and adds a row, and gives its number. Only fp8 uses `fp8_scale`.
    pub fn push(&mut self, values: &[f32], fp8_scale: f32) -> usize {
        let (dtype, start, bytes) = (self.dtype, self.codes.len(), row_bytes(self.dtype, self.dim));
        self.codes.resize(start + bytes, 0);
        let codes = &mut self.codes[start..];
        if is_integer(dtype) {
            let pair = quantise(dtype, values, codes);
            self.pairs.extend(pair.iter().flat_map(|part| part.to_le_bytes()));
        } else {
            let scale = if dtype == DType::F8E4M3 { fp8_scale } else { 1.0 };
            encode(dtype, values.iter().map(|value| (value / scale).into()), codes);
        }
        start / bytes
    }

    /// One row's bytes.
    pub fn codes_of(&self, row: usize) -> &[u8] {
        let bytes = row_bytes(self.dtype, self.dim);
        &self.codes[row * bytes..][..bytes]
    }

    /// The bytes of one integer row's `(zero, scale)`.
    pub fn pair_of(&self, row: usize) -> &[u8] {
        &self.pairs[row * 8..][..8]
    }

    /// Adds the values of a row's first `columns` to `values`.
    pub fn dequantise(&self, row: usize, columns: usize, fp8_scale: f32, values: &mut Vec<f64>) {
        let (codes, start) = (&self.codes_of(row)[..row_bytes(self.dtype, columns)], values.len());
        if self.dtype == DType::U8 {
            values.extend(codes.iter().flat_map(|byte| [byte & 15, byte >> 4]).map(f64::from));
        } else {
            decode(self.dtype, codes, values);
        }
        let [zero, scale] = match self.dtype {
            DType::F8E4M3 => [0.0, fp8_scale],
            DType::I8 | DType::U8 => {
                [0, 1].map(|part| f32::from_le_bytes(self.pair_of(row).as_chunks().0[part]))
            }
            _ => return,
        };
        values[start..].iter_mut().for_each(|code| *code = (*code - f64::from(zero)) * f64::from(scale));
    }
}

/// Fills zeroed `codes`, and gives `(zero, scale)`. The format defines every step in f32.
fn quantise(dtype: DType, values: &[f32], codes: &mut [u8]) -> [f32; 2] {
    let (low, high) = if dtype == DType::I8 { (-128.0, 127.0) } else { (0.0, 15.0) };
    let min = values.iter().copied().fold(f32::INFINITY, f32::min);
    let max = values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let scale = ((max - min) / (high - low)).max(min.abs().max(max.abs()) / 65536.0).max(2f32.powi(-60));
    let zero = low - (min / scale).round_ties_even();
    for (column, value) in values.iter().enumerate() {
        let code = ((value / scale).round_ties_even() + zero).clamp(low, high);
        if dtype == DType::I8 {
            codes[column] = code as i8 as u8;
        } else {
            codes[column / 2] |= (code as u8) << (column % 2 * 4);
        }
    }
    [zero, scale]
}
