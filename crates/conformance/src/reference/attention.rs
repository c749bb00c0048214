//! Attention in f64, with a bound on each element's error that follows from the formats involved.

use warpcell::{DType, Device};

use super::is_quantised;
use crate::compare::Expected;

/// What f32 arithmetic may lose on a score, relative to its terms: four roundings.
const SCORE_NOISE: f64 = 1.0 / (1 << 22) as f64;
/// What it may lose in exponentials, logarithms and running sums: 32 roundings.
const SUM_NOISE: f64 = 1.0 / (1 << 19) as f64;
/// Independent errors add as their root sum of squares. This many times that, of their bounds, is 7 deviations.
const SPREAD: f64 = 3.0;

/// The roundings that a back end is allowed.
#[derive(Debug, Clone, Copy)]
pub struct Precision {
    probabilities: DType,
    output: DType,
}

impl Precision {
    /// Tensor cores take probabilities in the cache's 16-bit type, or in f16 when it is quantised.
    pub fn of(device: Device, dtype: DType, cache: DType) -> Self {
        let probabilities = match device {
            Device::Cuda(_) if dtype != DType::F32 && is_quantised(cache) => DType::F16,
            Device::Cuda(_) => dtype,
            Device::Cpu => DType::F32,
        };
        Self { probabilities, output: dtype }
    }
}

fn unit_roundoff(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 2f64.powi(-8),
        DType::F16 => 2f64.powi(-11),
        _ => 2f64.powi(-24),
    }
}

/// One KV head's keys and values for consecutive tokens of a request.
#[derive(Debug, Default)]
pub struct History {
    /// The position of the first token.
    pub start: usize,
    /// `[tokens, key size]`.
    pub keys: Vec<f64>,
    /// `[tokens, v_dim]`.
    pub values: Vec<f64>,
    /// The values' head size.
    pub v_dim: usize,
}

/// How one query head scores keys.
#[derive(Debug, Clone, Copy, Default)]
pub struct Scoring {
    /// Multiplies `q . k`.
    pub scale: f64,
    /// How many keys a query sees, counting its own.
    pub window: Option<usize>,
    /// The limit of a score's magnitude.
    pub soft_cap: Option<f64>,
    /// ALiBi's slope, or 0.
    pub slope: f64,
    /// The score of a key whose value is zero.
    pub sink: Option<f64>,
}

/// One query head's results.
#[derive(Debug)]
pub struct ExpectedRow {
    /// The output.
    pub out: Vec<Expected>,
    /// The log-sum-exp.
    pub lse: Expected,
}

/// A score, the error that f32 may make in it, and the value that it weighs.
struct Term<'a> {
    score: f64,
    noise: f64,
    value: &'a [f64],
}

/// Attends a query to the keys among a request's first `seen` tokens; it is itself the last of those.
pub fn attend(
    q: &[f32],
    seen: usize,
    history: &History,
    scoring: &Scoring,
    precision: Precision,
) -> ExpectedRow {
    let first = scoring.window.map_or(0, |window| seen.saturating_sub(window));
    let term = |position: usize| {
        let token = position - history.start;
        let products = q.iter().zip(&history.keys[token * q.len()..]).map(|(&q, k)| f64::from(q) * k);
        let (dot, size) = products.fold((0.0, 0.0), |(dot, size), term| (dot + term, size + term.abs()));
        let scaled = dot * scoring.scale;
        let capped = scoring.soft_cap.map_or(scaled, |cap| cap * (scaled / cap).tanh());
        let bias = scoring.slope * (seen - 1 - position) as f64;
        let size = size * scoring.scale.abs() + bias.abs() + scoring.soft_cap.unwrap_or(0.0);
        let value = &history.values[token * history.v_dim..][..history.v_dim];
        Term { score: capped - bias, noise: size * SCORE_NOISE, value }
    };
    let sink = scoring.sink.map(|score| Term { score, noise: 0.0, value: &[] });
    weigh((first..seen).map(term).chain(sink).collect(), history.v_dim, precision)
}

/// Merges partial results, each a log-sum-exp and its `dim` values.
pub fn merge<'a>(parts: impl Iterator<Item = (f64, &'a [f64])>, dim: usize, output: DType) -> ExpectedRow {
    let terms = parts.map(|(score, value)| Term { score, noise: score.abs() * SCORE_NOISE, value });
    weigh(terms.collect(), dim, Precision { probabilities: DType::F32, output })
}

/// Sums over one output's terms: themselves, their magnitudes, their errors' bounds, and those squared.
#[derive(Clone, Copy, Default)]
struct Column {
    value: f64,
    size: f64,
    errors: f64,
    squares: f64,
}

fn weigh(mut terms: Vec<Term<'_>>, dim: usize, precision: Precision) -> ExpectedRow {
    terms.retain(|term| term.score != f64::NEG_INFINITY);
    let Some(max) = terms.iter().map(|term| term.score).reduce(f64::max) else {
        return ExpectedRow {
            out: vec![Expected::exactly(0.0); dim],
            lse: Expected::exactly(f64::NEG_INFINITY),
        };
    };
    let total: f64 = terms.iter().map(|term| (term.score - max).exp()).sum();
    // A probability far below the largest is subnormal in f16, where its error no longer shrinks with it.
    let underflow = if precision.probabilities == DType::F16 { 2f64.powi(-25) / total } else { 0.0 };
    let mut columns = vec![Column::default(); dim];
    let (mut weight_errors, mut weight_squares) = (0.0, 0.0);
    for term in &terms {
        let weight = (term.score - max).exp() / total;
        let error = weight * (unit_roundoff(precision.probabilities) + term.noise) + underflow.min(weight);
        weight_errors += error;
        weight_squares += error * error;
        for (column, value) in columns.iter_mut().zip(term.value) {
            column.value += weight * value;
            column.size += weight * value.abs();
            column.errors += error * value.abs();
            column.squares += error * value * error * value;
        }
    }
    let likely = |worst: f64, squares: f64| worst.min(SPREAD * squares.sqrt());
    let smallest = if precision.output == DType::F16 { 2f64.powi(-25) } else { f32::MIN_POSITIVE.into() };
    let element = |Column { value, size, errors, squares }| {
        let rounding = value.abs() * (unit_roundoff(precision.output) + weight_errors) + smallest;
        Expected { value, tolerance: rounding + likely(errors, squares) + size * SUM_NOISE }
    };
    let lse = max + total.ln();
    let tolerance = likely(weight_errors, weight_squares) + SUM_NOISE * (1.0 + lse.abs());
    ExpectedRow { out: columns.into_iter().map(element).collect(), lse: Expected { value: lse, tolerance } }
}

/// ALiBi's slope for a head: a geometric series for the largest power of two, then every other slope of the next.
pub fn standard_slope(head: usize, heads: usize) -> f64 {
    let series = |index: usize, count: usize| 256f64.powf(-((index + 1) as f64) / count as f64);
    let count = 1 << heads.ilog2();
    if head < count { series(head, count) } else { series(2 * (head - count), 2 * count) }
}
