//! One step of online softmax, for a block of rows.

use warpcell_cpu::simd::prelude::*;
use warpcell_cpu::simd::{Lanes, exp, f32x16, tanh};

use super::super::state::Weight;
use super::super::tile::TILE;
use super::{BLOCK_ROWS, Block};

/// How a block's products with a tile's keys become scores.
pub(in crate::cpu) struct Scoring<'a> {
    /// The keys that its rows see.
    pub count: usize,
    pub scale: f32,
    /// For integers, each key's and each value's scale.
    pub token_scales: Option<[&'a [f32; TILE]; 2]>,
    /// 0 for none.
    pub soft_cap: f32,
    /// For ALiBi, each row's slope and its distance from the first key.
    pub alibi: Option<[(f32, i32); BLOCK_ROWS]>,
}

/// A row's reference score rises only when a score passes it by this much. Following every new maximum would
/// mispredict a branch and rescale the sums on many of a segment's tiles.
const HEADROOM: f32 = 4.0;
/// Scores are worked on 16 at a time at every level, so that narrower vectors' dependency chains interleave.
const WIDTH: usize = 16;

/// Replaces each [`WIDTH`] of `$numbers`, which start at index `$first`. A closure would not be sure to inline.
macro_rules! update {
    ($simd:ident, $numbers:expr, |$first:pat_param, $old:ident| $new:expr) => {
        for ($first, part) in (0..).step_by(WIDTH).zip($numbers.chunks_exact_mut(WIDTH)) {
            let $old = f32x16::from_slice($simd, part);
            $new.store_slice(part);
        }
    };
}

/// See [`super::Math::weigh`]. The weights that it leaves include the values' scales.
#[inline(never)]
pub(super) fn weigh<S: Lanes>(
    simd: S,
    scoring: &Scoring<'_>,
    block: &mut Block,
    weights: &mut [Weight],
    sums: &mut [f32],
    stride: usize,
) {
    simd.vectorize(
        #[inline(always)]
        || {
            // Each stage covers all the rows before the next begins, so that the rows overlap in time.
            let rows = &mut block.weights[..weights.len()];
            for (scores, products) in rows.iter_mut().zip(&block.products) {
                let products = products.0.chunks_exact(S::LANES * S::LANES);
                for (scores, products) in scores.0.chunks_exact_mut(S::LANES).zip(products) {
                    (simd.sum_each(products) * scoring.scale).store_slice(scores);
                }
            }
            for (row, (scores, weight)) in rows.iter_mut().zip(&mut *weights).enumerate() {
                adjust(simd, scoring, row, &mut scores.0);
                raise_reference(simd, &scores.0, weight, &mut sums[row * stride..][..stride]);
            }
            for (scores, weight) in rows.iter_mut().zip(weights) {
                // While every score is -inf, so is the reference, and subtracting it would give NaN.
                let shift = if weight.reference == f32::NEG_INFINITY { 0.0 } else { weight.reference };
                let mut total = f32x16::splat(simd, 0.0);
                update!(simd, scores.0, |_, score| {
                    let share = exp(simd, score - shift);
                    total += share;
                    share
                });
                weight.sum += total.reduce_sum();
                if let Some([_, scales]) = scoring.token_scales {
                    update!(simd, scores.0, |first, share| share
                        * f32x16::from_slice(simd, &scales[first..][..WIDTH]));
                }
            }
        },
    );
}

/// Applies the options, and hides whatever is past the last key.
#[inline(always)]
fn adjust<S: Lanes>(simd: S, scoring: &Scoring<'_>, row: usize, scores: &mut [f32; TILE]) {
    let lanes = f32x16::from_fn(simd, |lane| lane as f32);
    if let Some([scales, _]) = scoring.token_scales {
        update!(simd, scores, |first, score| score * f32x16::from_slice(simd, &scales[first..][..WIDTH]));
    }
    if scoring.soft_cap != 0.0 {
        update!(simd, scores, |_, score| tanh(simd, score / scoring.soft_cap) * scoring.soft_cap);
    }
    if let Some(alibi) = &scoring.alibi {
        let (slope, distance) = alibi[row];
        update!(simd, scores, |first, score| (lanes - (distance - first) as f32).mul_add(slope, score));
    }
    if scoring.count < TILE {
        let (count, unseen) = (scoring.count as i32, f32x16::splat(simd, f32::NEG_INFINITY));
        update!(simd, scores, |first, score| lanes.simd_lt((count - first) as f32).select(score, unseen));
    }
}

#[inline(always)]
fn raise_reference<S: Lanes>(simd: S, scores: &[f32; TILE], weight: &mut Weight, sums: &mut [f32]) {
    let mut highest = f32x16::from_slice(simd, &scores[..WIDTH]);
    for part in scores[WIDTH..].chunks_exact(WIDTH) {
        highest = highest.max(f32x16::from_slice(simd, part));
    }
    // A difference, because the headroom would round when added to a large reference.
    if (highest - weight.reference).simd_gt(HEADROOM).any_true() {
        let reference = highest.reduce_max();
        if weight.sum != 0.0 {
            let shrink = exp(simd, S::f32s::splat(simd, weight.reference - reference))[0];
            update!(simd, sums, |_, sum| sum * shrink);
            weight.sum *= shrink;
        }
        weight.reference = reference;
    }
}
