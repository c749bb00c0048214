//! One step of online softmax.

use warpcell_cpu::simd::prelude::*;
use warpcell_cpu::simd::{Lanes, exp_nonpositive, tanh};

use super::super::state::Weight;
use super::Scores;

/// How one row's products with a tile's keys become scores.
pub(in crate::cpu) struct Row<'a> {
    /// The keys that the row sees.
    pub count: usize,
    pub scale: f32,
    /// For integers, each key's and each value's scale, with room to read whole vectors.
    pub token_scales: Option<[&'a [f32]; 2]>,
    /// 0 for none.
    pub soft_cap: f32,
    /// 0 for none.
    pub slope: f32,
    /// From the first key to the query.
    pub distance: usize,
}

/// See [`super::Math::weigh`]. The weights that it leaves include the values' scales.
#[inline(never)]
pub(super) fn weigh<S: Lanes>(
    simd: S,
    row: &Row<'_>,
    scores: &mut Scores,
    weight: &mut Weight,
    sums: &mut [f32],
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let scores = &mut scores.0[..row.count.next_multiple_of(S::LANES)];
            let (lanes, unseen) =
                (S::f32s::from_fn(simd, |lane| lane as f32), S::f32s::splat(simd, f32::NEG_INFINITY));
            let mut highest = unseen;
            for (first, scores) in (0..).step_by(S::LANES).zip(scores.chunks_exact_mut(S::LANES)) {
                let mut score = S::f32s::from_slice(simd, scores) * row.scale;
                if let Some([key_scales, _]) = row.token_scales {
                    score *= S::f32s::from_slice(simd, &key_scales[first..][..S::LANES]);
                }
                if row.soft_cap != 0.0 {
                    score = tanh(simd, score / row.soft_cap) * row.soft_cap;
                }
                if row.slope != 0.0 {
                    score = (lanes - (row.distance - first) as f32).mul_add(row.slope, score);
                }
                if first + S::LANES > row.count {
                    score = lanes.simd_lt((row.count - first) as f32).select(score, unseen);
                }
                highest = highest.max(score);
                score.store_slice(scores);
            }

            let highest = highest.reduce_max();
            if highest > weight.max {
                if weight.sum != 0.0 {
                    let shrink = exp_nonpositive(simd, S::f32s::splat(simd, weight.max - highest))[0];
                    sums.iter_mut().for_each(|sum| *sum *= shrink);
                    weight.sum *= shrink;
                }
                weight.max = highest;
            }

            // While every score is -inf, subtracting the maximum would give NaN.
            let shift = if weight.max == f32::NEG_INFINITY { 0.0 } else { weight.max };
            let mut total = S::f32s::splat(simd, 0.0);
            for (first, scores) in (0..).step_by(S::LANES).zip(scores.chunks_exact_mut(S::LANES)) {
                let mut share = exp_nonpositive(simd, S::f32s::from_slice(simd, scores) - shift);
                total += share;
                if let Some([_, value_scales]) = row.token_scales {
                    share *= S::f32s::from_slice(simd, &value_scales[first..][..S::LANES]);
                }
                share.store_slice(scores);
            }
            weight.sum += total.reduce_sum();
        },
    );
}
