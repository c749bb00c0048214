//! Queries times keys, and weights times values, widening the cache as it is read.
//!
//! Loops over constant bounds index their arrays, so that they unroll and the arrays stay in registers.
#![expect(clippy::needless_range_loop)]

use warpcell_cpu::simd::prelude::*;
use warpcell_cpu::simd::{Encoding, LINE, Lanes, MAX_LANES, load, store};

use super::super::memory::pointer;
use super::super::prefetch::{Pace, Prefetcher};
use super::super::state::Matrix;
use super::super::tile::TILE;
use super::{Block, Order, Tokens};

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

/// For a loop whose every turn multiplies `elements` of the cache by `rows` numbers each.
#[inline(always)]
fn pace<E: Encoding>(prefetcher: &mut Prefetcher, turns: usize, rows: usize, elements: usize) -> Pace {
    // Integers come with scales, which need fetching too.
    prefetcher.pace(turns, rows * elements, (elements * E::BITS / 8 + usize::from(E::INTEGER)).div_ceil(LINE))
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

/// Puts each step of `rows` in the order that [`Encoding::load`] gives, or back.
#[inline(always)]
pub(super) fn reorder<S: Lanes, E: Encoding>(simd: S, rows: &mut [f32], to: Order) {
    if E::EVENS_FIRST {
        for step in rows.chunks_exact_mut(2 * S::LANES) {
            let (first, second) = step.split_at_mut(S::LANES);
            let (a, b) = (S::f32s::from_slice(simd, first), S::f32s::from_slice(simd, second));
            let (a, b) = if to == Order::Loaded { a.deinterleave(b) } else { a.interleave(b) };
            a.store_slice(first);
            b.store_slice(second);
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
    block: &mut Block,
    prefetcher: &mut Prefetcher,
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let Tokens { addresses, offset, zeros, columns } = *keys;
            let (count, stride, nothing) = (addresses.len(), queries.len() / ROWS, S::f32s::splat(simd, 0.0));
            assert!(count <= TILE && columns <= stride && zeros.len() == count);
            let steps = columns / (2 * S::LANES);
            for first in (0..count).step_by(KEYS) {
                let mut pace = pace::<E>(prefetcher, steps, ROWS, KEYS * 2 * S::LANES);
                let mut rows = [(std::ptr::null(), 0.0); KEYS];
                for key in 0..KEYS {
                    // Past the end, the last key is scored again.
                    let token = (first + key).min(count - 1);
                    rows[key] = (pointer::<u8>(addresses[token] + offset).cast_const(), zeros[token]);
                }
                let mut sums = [[nothing; KEYS]; ROWS];
                for index in 0..steps {
                    let (column, mut parts) = (index * 2 * S::LANES, [[nothing; 2]; KEYS]);
                    pace.turn();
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
                for row in 0..ROWS {
                    let target = &mut block.products[row].0[first * S::LANES..][..KEYS * S::LANES];
                    for key in 0..KEYS {
                        sums[row][key].store_slice(&mut target[key * S::LANES..][..S::LANES]);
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
    block: &Block,
    sums: &mut [f32],
    prefetcher: &mut Prefetcher,
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let (width, mut column) = (2 * S::LANES, 0);
            assert!(values.columns <= sums.len() / ROWS);
            // SAFETY: the caller's promise, and the columns fit in a row of `sums`.
            unsafe {
                while column + STEPS * width <= values.columns {
                    accumulate_columns::<S, E, ROWS, STEPS>(simd, values, block, sums, column, prefetcher);
                    column += STEPS * width;
                }
                while const { STEPS > 1 } && column < values.columns {
                    accumulate_columns::<S, E, ROWS, 1>(simd, values, block, sums, column, prefetcher);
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
    block: &Block,
    sums: &mut [f32],
    column: usize,
    prefetcher: &mut Prefetcher,
) {
    let (width, stride, count) = (2 * S::LANES, sums.len() / ROWS, values.addresses.len());
    let mut pace = pace::<E>(prefetcher, count, ROWS, STEPS * width);
    let mut totals = [[[S::f32s::splat(simd, 0.0); 2]; STEPS]; ROWS];
    assert!(count <= TILE && values.zeros.len() == count);
    for token in 0..count {
        pace.turn();
        let source = pointer(values.addresses[token] + values.offset);
        for index in 0..STEPS {
            // SAFETY: the caller's promise.
            let parts = unsafe { step::<S, E>(simd, source, column + index * width, values.zeros[token]) };
            for row in 0..ROWS {
                let weight = S::f32s::splat(simd, block.weights[row].0[token]);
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
