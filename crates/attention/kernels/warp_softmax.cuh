// One warp's running attention for 16 query rows, held in tensor-core fragments.
#pragma once

#include "operands.cuh"
#include "queries.cuh"
#include "state.cuh"

// Lane 4g + t has rows g and g + 8 (its two halves) and, of each 8 keys or columns, 2t and 2t + 1.
template <Format kFormat, u32 kDim, u32 kTile>
struct WarpSoftmax {
  using Cached = Operands<kFormat>;
  // f16 weights are raised, so that the small ones of a long context do not fall among the subnormals.
  static constexpr float kBoost = Cached::kBf16 ? 1 : 1024;

  // Scores may pass the peak by this much before it is moved, which costs shuffles and a pass over the sums.
  static constexpr float kSlack = 3;

  // Most decoding has 8 rows or fewer.
  bool has_second_half = true;
  float scores[kTile / 8][4];
  u32 weights[kTile / 16][4];
  float sums[kDim / 8][4] = {};
  float peak[2] = {-infinity(), -infinity()};
  // These two are sums over this lane's keys alone, until the end.
  float weight[2] = {}, zero_sum[2] = {};

  static DEVICE u32 row_of_half(u32 half) { return lane_index() / 4 + 8 * half; }
  static DEVICE u32 key_of(u32 group, u32 i) { return 8 * group + lane_index() % 4 * 2 + i % 2; }

  template <typename Body>
  DEVICE void for_each_half(Body body) {
    body(0);
    if (has_second_half) body(1);
  }

  template <typename Body>
  DEVICE void for_each_score(u32 half, Body body) {
#pragma unroll
    for (u32 group = 0; group < kTile / 8; ++group) {
#pragma unroll
      for (u32 i = 0; i < 2; ++i) body(scores[group][2 * half + i], key_of(group, i));
    }
  }

  // Turns products with the codes of the keys from `first_key` on into scores.
  // In a bundle, a row ignores the other heads' keys.
  template <bool kBundles = false>
  DEVICE void finish_scores(const AttentionParams& p, const Work& work, const QueryRow* rows,
                            const Affine* keys, u32 first_key) {
    for_each_half([&](u32 half) {
      const QueryRow& row = rows[row_of_half(half)];
      for_each_score(half, [&](float& score, u32 key) {
        if constexpr (is_integer(kFormat)) score = (score - keys[key].zero * row.sum) * keys[key].scale;
        score *= row.factor;
      });
    });
    const u32 shift = kBundles ? p.division.bundle_shift : 0;
    if (shift) {
      for_each_half([&](u32 half) {
        const u32 member = kv_head_of(p, rows[row_of_half(half)]) - work.kv_head;
        for_each_score(half, [&](float& score, u32 key) {
          score = bundle_member(p, key % 8) == member ? score : -infinity();
        });
      });
    }
    if (scores_are_plain(p, work, first_key, kTile >> shift)) return;
    for_each_half([&](u32 half) {
      const QueryRow& row = rows[row_of_half(half)];
      for_each_score(half, [&](float& score, u32 key) {
        if (score != -infinity())
          score = adjust_score(p, score, first_key + (key >> shift), work.key_end, row.position, row.slope);
      });
    });
  }

  // Turns scores into the weights of the values' codes, and rescales what is summed so far to match.
  //
  // An integer value's scale is part of its weight. Counting the scale's exponent in the peak keeps the
  // largest weight near 1, whatever the values' magnitude.
  DEVICE void weigh(const Affine* values) {
    float highest[2] = {peak[0], peak[1]};
    for_each_half([&](u32 half) {
      for_each_score(half, [&](float& score, u32 key) {
        const float raised =
            is_integer(kFormat) ? score + log2_fast(fmaxf(fabsf(values[key].scale), kSmallestScale)) : score;
        highest[half] = fmaxf(highest[half], raised);
      });
    });
    if (__any_sync(kAllLanes, highest[0] > peak[0] + kSlack || highest[1] > peak[1] + kSlack)) {
      for_each_half([&](u32 half) {
        const float new_peak = lanes_max<4>(highest[half]),
                    shrink = exp2_fast(peak[half] - reference_of(new_peak));
        peak[half] = new_peak, weight[half] *= shrink, zero_sum[half] *= shrink;
#pragma unroll
        for (auto& sum : sums) sum[2 * half] *= shrink, sum[2 * half + 1] *= shrink;
      });
    }
#pragma unroll
    for (auto& pairs : weights) pairs[1] = pairs[3] = 0;
    for_each_half([&](u32 half) {
      const float reference = reference_of(peak[half]);
      for_each_score(half, [&](float& score, u32 key) {
        score = exp2_fast(score - reference);
        weight[half] += score;
        score *= is_integer(kFormat) ? values[key].scale * kBoost : kBoost;
      });
#pragma unroll
      for (u32 group = 0; group < kTile / 8; ++group) {
        const u32 pair = narrow_pair(Cached::kCompute, scores[group][2 * half], scores[group][2 * half + 1]);
        weights[group / 2][group % 2 * 2 + half] = pair;
        if constexpr (is_integer(kFormat)) {
          // The rounded weights, so that a code equal to its zero cancels.
          zero_sum[half] += from_f16(pair) * (Cached::kCentre - values[key_of(group, 0)].zero);
          zero_sum[half] += from_f16(pair >> 16) * (Cached::kCentre - values[key_of(group, 1)].zero);
        }
      }
    });
  }

  // Writes the first `count` rows: kDim sums, still to be divided by kBoost, then the peak and the weight.
  template <u32 kStride>
  DEVICE void unload(float (*rows)[kStride], int count) {
    for_each_half([&](u32 half) {
      const float total = lanes_sum<4>(weight[half]);
      const float offset = is_integer(kFormat) ? lanes_sum<4>(zero_sum[half]) : 0;
      if (static_cast<int>(row_of_half(half)) >= count) return;
      float* row = rows[row_of_half(half)];
      if (lane_index() % 4 == 0) row[kDim] = peak[half], row[kDim + 1] = total;
#pragma unroll
      for (u32 tile = 0; tile < kDim / 8; ++tile) {
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
          const float sum = sums[tile][2 * half + i];
          row[Cached::output_column(tile, key_of(0, i))] = is_integer(kFormat) ? sum + offset : sum;
        }
      }
    });
  }
};
