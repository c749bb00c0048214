//! Softmax attention over some of the keys, in a form to which more can be added.

use std::slice;

use warpcell_cpu::simd::{LINE, MAX_LANES};

/// The keys' total weight is `sum * exp(reference)`, and goes with values weighted by `exp(score - reference)`.
/// The reference is one of the scores, and not far below the highest.
#[derive(Debug, Clone, Copy)]
pub(super) struct Weight {
    pub reference: f32,
    pub sum: f32,
}

impl Weight {
    pub const EMPTY: Self = Self { reference: f32::NEG_INFINITY, sum: 0.0 };

    pub fn of_one(score: f32) -> Self {
        if score == f32::NEG_INFINITY { Self::EMPTY } else { Self { reference: score, sum: 1.0 } }
    }

    /// Adds other keys. An empty state changes nothing, whatever its values hold.
    pub fn absorb(&mut self, values: &mut [f32], other: Self, other_values: &[f32]) {
        if other.sum == 0.0 {
            return;
        }
        let reference = self.reference.max(other.reference);
        let (keep, take) = ((self.reference - reference).exp(), (other.reference - reference).exp());
        for (value, other) in values.iter_mut().zip(other_values) {
            *value = *value * keep + other * take;
        }
        *self = Self { reference, sum: self.sum * keep + other.sum * take };
    }

    /// Turns `values` into `unit` times their weighted mean, or zeros if there are no keys.
    pub fn normalise(self, values: &mut [f32], unit: f32) {
        if self.sum == 0.0 {
            values.fill(0.0);
        } else {
            values.iter_mut().for_each(|value| *value *= unit / self.sum);
        }
    }

    pub fn log_sum_exp(self) -> f32 {
        self.reference + self.sum.ln()
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([f32; LINE / 4]);

/// Rows that start on cache lines, each with room to end on a whole pair of vectors.
#[derive(Clone, Default)]
pub(super) struct Matrix {
    lines: Vec<Line>,
    stride: usize,
}

impl Matrix {
    /// Makes it a matrix of zeros.
    pub fn reset(&mut self, rows: usize, columns: usize) {
        self.stride = columns.next_multiple_of(2 * MAX_LANES);
        self.lines.clear();
        self.lines.resize(rows * self.stride * 4 / LINE, Line([0.0; _]));
    }

    /// Floats from one row to the next.
    pub fn stride(&self) -> usize {
        self.stride
    }

    pub fn rows(&self, first: usize, count: usize) -> &[f32] {
        // SAFETY: a line is floats with no padding.
        let all = unsafe { slice::from_raw_parts(self.lines.as_ptr().cast(), self.lines.len() * LINE / 4) };
        &all[first * self.stride..][..count * self.stride]
    }

    pub fn rows_mut(&mut self, first: usize, count: usize) -> &mut [f32] {
        // SAFETY: as in `rows`.
        let all =
            unsafe { slice::from_raw_parts_mut(self.lines.as_mut_ptr().cast(), self.lines.len() * LINE / 4) };
        &mut all[first * self.stride..][..count * self.stride]
    }
}

/// A weight and values for each of some query rows.
#[derive(Clone, Default)]
pub(super) struct States {
    pub weights: Vec<Weight>,
    pub values: Matrix,
    dim: usize,
}

impl States {
    /// Makes them empty.
    pub fn reset(&mut self, rows: usize, dim: usize) {
        self.dim = dim;
        self.weights.clear();
        self.weights.resize(rows, Weight::EMPTY);
        self.values.reset(rows, dim);
    }

    pub fn row(&self, row: usize) -> (Weight, &[f32]) {
        (self.weights[row], &self.values.rows(row, 1)[..self.dim])
    }

    pub fn row_mut(&mut self, row: usize) -> (&mut Weight, &mut [f32]) {
        (&mut self.weights[row], &mut self.values.rows_mut(row, 1)[..self.dim])
    }

    /// Takes the padding too, since a reordered row reaches into it.
    pub fn absorb(&mut self, other: &Self) {
        for (row, (weight, other_weight)) in self.weights.iter_mut().zip(&other.weights).enumerate() {
            weight.absorb(self.values.rows_mut(row, 1), *other_weight, other.values.rows(row, 1));
        }
    }
}
