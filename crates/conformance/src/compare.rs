//! The one comparer.

use crate::{Outcome, Stop};

/// What one element should be.
#[derive(Debug, Clone, Copy)]
pub struct Expected {
    /// The true value. One that is not finite must be matched in kind and sign.
    pub value: f64,
    /// The greatest distance allowed from it.
    pub tolerance: f64,
}

impl Expected {
    /// For an element that the operator leaves undefined.
    pub const ANYTHING: Self = Self { value: 0.0, tolerance: f64::INFINITY };

    /// Allows no error.
    pub const fn exactly(value: f64) -> Self {
        Self { value, tolerance: 0.0 }
    }

    /// The error as a multiple of the tolerance.
    fn excess(&self, actual: f64) -> f64 {
        if self.tolerance == f64::INFINITY || actual == self.value || (actual.is_nan() && self.value.is_nan())
        {
            0.0
        } else if actual.is_finite() && self.value.is_finite() {
            (actual - self.value).abs() / self.tolerance
        } else {
            f64::INFINITY
        }
    }
}

/// Compares two row-major arrays element by element. A failure names the worst, and where the wrong ones lie.
pub fn compare(name: &str, shape: &[usize], actual: &[f64], expected: &[Expected]) -> Outcome {
    let count: usize = shape.iter().product();
    if [actual.len(), expected.len()] != [count; 2] {
        let sizes = (actual.len(), expected.len());
        return Err(Stop::Failed(format!(
            "{name} of shape {shape:?} has {sizes:?} actual and expected elements"
        )));
    }
    let excesses = expected.iter().zip(actual).map(|(expected, &actual)| expected.excess(actual));
    let wrong: Vec<_> = excesses.enumerate().filter(|&(_, excess)| excess > 1.0).collect();
    let Some(&(worst, _)) = wrong.iter().rev().max_by(|a, b| a.1.total_cmp(&b.1)) else {
        return Ok(());
    };
    let extent = |axis: usize| {
        let along = wrong.iter().map(|&(flat, _)| coordinates(flat, shape)[axis]);
        along.clone().min().unwrap_or(0)..along.max().unwrap_or(0) + 1
    };
    let Expected { value, tolerance } = expected[worst];
    Err(Stop::Failed(format!(
        "{name}{:?} is {}, but should be {} ± {tolerance:.2e}; {} of {count} elements are wrong, within {:?} of {shape:?}",
        coordinates(worst, shape),
        actual[worst] as f32,
        value as f32,
        wrong.len(),
        (0..shape.len()).map(extent).collect::<Vec<_>>(),
    )))
}

/// Requires two results to have the same bits.
pub(crate) fn compare_bits(name: &str, first: &[f64], second: &[f64]) -> Outcome {
    let expected: Vec<_> = first.iter().map(|&value| Expected::exactly(value)).collect();
    compare(name, &[first.len()], second, &expected)?;
    match first.iter().zip(second).position(|(a, b)| a.to_bits() != b.to_bits()) {
        Some(at) => Err(Stop::Failed(format!("{name}[{at}] is {:?}, but was {:?}", second[at], first[at]))),
        None => Ok(()),
    }
}

/// The index of a row-major array's element.
pub(crate) fn coordinates(mut flat: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (at, size) in index.iter_mut().zip(shape).rev() {
        (*at, flat) = (flat % size, flat / size);
    }
    index
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_element_is_named() {
        let expected = [Expected { value: 1.0, tolerance: 0.1 }; 6];
        assert_eq!(compare("out", &[2, 3], &[1.05, 0.95, 1.0, 1.0, 1.0, 1.0], &expected), Ok(()));
        let failure = compare("out", &[2, 3], &[1.0, 1.2, 1.0, 1.0, 1.0, 3.0], &expected).unwrap_err();
        insta::assert_snapshot!(failure, @"out[1, 2] is 3, but should be 1 ± 1.00e-1; 2 of 6 elements are wrong, within [0..2, 1..3] of [2, 3]");
    }

    #[test]
    fn non_finite_values_must_match() {
        let values = [0.0, f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
        for (row, value) in values.into_iter().enumerate() {
            for (column, actual) in values.into_iter().enumerate() {
                let verdict = compare("x", &[1], &[actual], &[Expected { value, tolerance: 1e300 }]);
                assert_eq!(verdict.is_ok(), row == column, "{actual} against {value}");
            }
        }
        assert!(compare_bits("x", &[0.0], &[-0.0]).is_err());
    }
}
