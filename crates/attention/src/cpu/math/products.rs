//! Queries times keys, and weights times values, widening the cache as it is read.
//!
//! Loops over constant bounds index their arrays, so that they unroll and the arrays stay in registers.
#![expect(clippy::needless_range_loop)]

use std::ops::Range;

use warpcell_cpu::simd::prelude::*;
use warpcell_cpu::simd::{Encoding, LINE, Lanes, MAX_LANES, load, store};

use super::super::memory::pointer;
use super::super::prefetch::{Pace, Prefetcher};
use super::super::state::Matrix;
use super::super::tile::TILE;
use super::{Block, Order, Tokens};

/// Values summed across all their columns before the next are begun. Tokens are often a power of two apart, and
/// then more of them would push each other's half-read lines out of the first-level cache.
const BAND: usize = 16;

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
            assert!(count <= TILE && (2 * S::LANES..=stride).contains(&columns) && zeros.len() == count);
            let steps = columns / (2 * S::LANES);
            let loops = count.div_ceil(KEYS);
            let (together, mut paced, mut pace) = (prefetcher.loops_per_pace(loops), 0, Pace::default());
            for index in 0..loops {
                if index == paced {
                    pace = self::pace::<E>(prefetcher, together * steps, ROWS, KEYS * 2 * S::LANES);
                    paced += together;
                }
                let first = index * KEYS;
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
            let (width, count) = (2 * S::LANES, values.addresses.len());
            let (steps, each) = (values.columns / width, tokens_per_turn(STEPS));
            assert!(values.columns <= sums.len() / ROWS);
            let together = prefetcher.loops_per_pace(steps / STEPS);
            for band in 0..count.div_ceil(BAND) {
                let tokens = || band * BAND..count.min((band + 1) * BAND);
                let mut done = 0;
                // SAFETY: the caller's promise, and the columns fit in a row of `sums`.
                unsafe {
                    while done < steps / STEPS {
                        let turns = together * (tokens().len() / each);
                        let mut wide = pace::<E>(prefetcher, turns, ROWS, each * STEPS * width);
                        for column in (done..done + together).map(|index| index * STEPS * width) {
                            add_band::<S, E, ROWS, STEPS>(
                                simd,
                                values,
                                tokens(),
                                column,
                                block,
                                sums,
                                &mut wide,
                            );
                        }
                        done += together;
                    }
                    for index in steps / STEPS * STEPS..steps {
                        let each = tokens_per_turn(1);
                        let mut narrow = pace::<E>(prefetcher, tokens().len() / each, ROWS, each * width);
                        add_band::<S, E, ROWS, 1>(
                            simd,
                            values,
                            tokens(),
                            index * width,
                            block,
                            sums,
                            &mut narrow,
                        );
                    }
                }
            }
        },
    );
}

/// One step of one token is too little work to pay for a turn's prefetch and branch.
const fn tokens_per_turn(steps: usize) -> usize {
    if steps == 1 { 2 } else { 1 }
}

/// # Safety
/// `values` and each row of `sums` must have `STEPS` steps of columns from `column`.
#[inline(always)]
unsafe fn add_band<S: Lanes, E: Encoding, const ROWS: usize, const STEPS: usize>(
    simd: S,
    values: &Tokens<'_>,
    tokens: Range<usize>,
    column: usize,
    block: &Block,
    sums: &mut [f32],
    pace: &mut Pace,
) {
    let Tokens { addresses, offset, zeros, .. } = *values;
    let (width, stride, each) = (2 * S::LANES, sums.len() / ROWS, tokens_per_turn(STEPS));
    let mut totals = [[[S::f32s::splat(simd, 0.0); 2]; STEPS]; ROWS];
    assert!(tokens.end <= addresses.len().min(zeros.len()).min(TILE));
    // A closure would not be sure to inline.
    macro_rules! add {
        ($token:expr) => {
            // SAFETY: the token is below the end that was checked, and the rest is the caller's promise.
            unsafe {
                let (source, zero) =
                    (pointer(addresses.get_unchecked($token) + offset), *zeros.get_unchecked($token));
                for index in 0..STEPS {
                    let parts = step::<S, E>(simd, source, column + index * width, zero);
                    for row in 0..ROWS {
                        let weight = S::f32s::splat(simd, *block.weights[row].0.get_unchecked($token));
                        for half in 0..2 {
                            totals[row][index][half] = weight.mul_add(parts[half], totals[row][index][half]);
                        }
                    }
                }
            }
        };
    }
    for turn in 0..tokens.len() / each {
        pace.turn();
        for index in 0..each {
            add!(tokens.start + turn * each + index);
        }
    }
    if !tokens.len().is_multiple_of(each) {
        add!(tokens.end - 1);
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
