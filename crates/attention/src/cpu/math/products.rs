//! Queries times keys, and weights times values, widening the cache as it is read.
//!
//! Loops over constant bounds index their arrays, so that they unroll and the arrays stay in registers.
#![expect(clippy::needless_range_loop)]

use warpcell_cpu::simd::prelude::*;
use warpcell_cpu::simd::{Encoding, Lanes, MAX_LANES, load, store};

use super::super::memory::pointer;
use super::super::prefetch::Prefetcher;
use super::super::state::Matrix;
use super::{Scores, Tokens};

/// One step of a row, less its zero point.
///
/// # Safety
/// The row must have a whole step of columns from `column`.
#[inline(always)]
unsafe fn step<S: Lanes, E: Encoding>(simd: S, row: *const u8, column: usize, zero: f32) -> [S::f32s; 2] {
    let offset = if E::BITS < 8 { column / (8 / E::BITS) } else { column * (E::BITS / 8) };
    // SAFETY: the caller's promise.
    let [low, high] = unsafe { E::load(simd, row.add(offset)) };
    if E::INTEGER { [low - zero, high - zero] } else { [low, high] }
}

/// # Safety
/// See [`super::Math::widen`].
#[inline(always)]
pub(super) unsafe fn widen<S: Lanes, E: Encoding>(simd: S, tokens: &Tokens<'_>, tile: &mut Matrix) {
    let width = 2 * S::LANES;
    let whole = tokens.columns / width * width;
    let mut tail = [0u8; 2 * MAX_LANES * size_of::<f32>()];
    for (token, (address, &zero)) in tokens.addresses.iter().zip(tokens.zeros).enumerate() {
        let row = pointer::<u8>(address + tokens.offset);
        let target = tile.rows_mut(token, 1)[..tokens.columns.next_multiple_of(width)].as_mut_ptr();
        // SAFETY: whole steps are inside the row, and the rest is read from a padded copy.
        unsafe {
            for column in (0..whole).step_by(width) {
                let [low, high] = step::<S, E>(simd, row, column, zero);
                store(low, target.add(column));
                store(high, target.add(column + S::LANES));
            }
            if whole < tokens.columns {
                row.add(whole * E::BITS / 8)
                    .copy_to(tail.as_mut_ptr(), (tokens.columns - whole) * E::BITS / 8);
                let [low, high] = step::<S, E>(simd, tail.as_ptr(), 0, zero);
                store(low, target.add(whole));
                store(high, target.add(whole + S::LANES));
            }
        }
    }
}

/// Scores `ROWS` queries against `KEYS` keys at a time.
///
/// # Safety
/// See [`super::Math::score`].
pub(super) unsafe fn score<S: Lanes, E: Encoding, const ROWS: usize, const KEYS: usize>(
    simd: S,
    keys: &Tokens<'_>,
    queries: &[f32],
    scores: &mut [Scores],
    prefetcher: &mut Prefetcher,
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let Tokens { addresses, offset, zeros, columns } = *keys;
            let (count, stride, nothing) = (addresses.len(), queries.len() / ROWS, S::f32s::splat(simd, 0.0));
            assert!(scores.len() == ROWS && columns <= stride && zeros.len() == count);
            for first in (0..count).step_by(KEYS) {
                prefetcher.advance(ROWS * KEYS * columns);
                let mut rows = [(std::ptr::null(), 0.0); KEYS];
                for key in 0..KEYS {
                    // Past the end, the last key is scored again.
                    let token = (first + key).min(count - 1);
                    rows[key] = (pointer::<u8>(addresses[token] + offset).cast_const(), zeros[token]);
                }
                let mut sums = [[nothing; KEYS]; ROWS];
                for index in 0..columns / (2 * S::LANES) {
                    let (column, mut parts) = (index * 2 * S::LANES, [[nothing; 2]; KEYS]);
                    for key in 0..KEYS {
                        // SAFETY: the caller's promise.
                        parts[key] = unsafe { step::<S, E>(simd, rows[key].0, column, rows[key].1) };
                    }
                    for half in 0..2 {
                        for row in 0..ROWS {
                            let at = row * stride + column + half * S::LANES;
                            // SAFETY: the columns fit in a row of `queries`.
                            let query: S::f32s = unsafe { load(simd, queries.as_ptr().add(at)) };
                            for key in 0..KEYS {
                                sums[row][key] = query.mul_add(parts[key][half], sums[row][key]);
                            }
                        }
                    }
                }
                for four in 0..(ROWS * KEYS).div_ceil(4) {
                    let mut vectors = [nothing; 4];
                    for index in 0..4.min(ROWS * KEYS - 4 * four) {
                        vectors[index] = sums.as_flattened()[4 * four + index];
                    }
                    let totals = simd.sum_each(vectors);
                    for index in 0..(4 / KEYS).min(ROWS - 4 / KEYS * four) {
                        let target = &mut scores[4 / KEYS * four + index].0[first..first + KEYS];
                        target.copy_from_slice(&totals[index * KEYS..][..KEYS]);
                    }
                }
            }
        },
    );
}

/// Adds to `ROWS` rows of sums, `STEPS` steps of columns at a time.
///
/// # Safety
/// See [`super::Math::accumulate`].
pub(super) unsafe fn accumulate<S: Lanes, E: Encoding, const ROWS: usize, const STEPS: usize>(
    simd: S,
    values: &Tokens<'_>,
    weights: &[Scores],
    sums: &mut [f32],
    prefetcher: &mut Prefetcher,
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let (width, mut column) = (2 * S::LANES, 0);
            assert!(weights.len() == ROWS && values.columns <= sums.len() / ROWS);
            // SAFETY: the caller's promise, and the columns fit in a row of `sums`.
            unsafe {
                while column + STEPS * width <= values.columns {
                    prefetcher.advance(ROWS * STEPS * width * values.addresses.len());
                    accumulate_columns::<S, E, ROWS, STEPS>(simd, values, weights, sums, column);
                    column += STEPS * width;
                }
                while const { STEPS > 1 } && column < values.columns {
                    prefetcher.advance(ROWS * width * values.addresses.len());
                    accumulate_columns::<S, E, ROWS, 1>(simd, values, weights, sums, column);
                    column += width;
                }
            }
        },
    );
}

/// # Safety
/// `values` and each row of `sums` must have `STEPS` steps of columns from `column`.
#[inline(always)]
unsafe fn accumulate_columns<S: Lanes, E: Encoding, const ROWS: usize, const STEPS: usize>(
    simd: S,
    values: &Tokens<'_>,
    weights: &[Scores],
    sums: &mut [f32],
    column: usize,
) {
    let (width, stride, count) = (2 * S::LANES, sums.len() / ROWS, values.addresses.len());
    let mut totals = [[[S::f32s::splat(simd, 0.0); 2]; STEPS]; ROWS];
    assert!(count <= weights[0].0.len() && values.zeros.len() == count);
    for token in 0..count {
        let source = pointer(values.addresses[token] + values.offset);
        for index in 0..STEPS {
            // SAFETY: the caller's promise.
            let parts = unsafe { step::<S, E>(simd, source, column + index * width, values.zeros[token]) };
            for row in 0..ROWS {
                let weight = S::f32s::splat(simd, weights[row].0[token]);
                for half in 0..2 {
                    totals[row][index][half] = weight.mul_add(parts[half], totals[row][index][half]);
                }
            }
        }
    }
    for row in 0..ROWS {
        for vector in 0..2 * STEPS {
            // SAFETY: the caller's promise.
            unsafe {
                let target = sums.as_mut_ptr().add(row * stride + column + vector * S::LANES);
                store(totals[row][vector / 2][vector % 2] + load::<S, S::f32s>(simd, target), target);
            }
        }
    }
}
