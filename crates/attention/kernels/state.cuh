// Softmax over some of a row's keys, in a form that merges with softmax over others.
#pragma once

#include "interface.h"

// What to subtract from scores. With no keys yet the peak is -inf, and -inf - -inf would be NaN.
DEVICE float reference_of(float peak) { return peak == -infinity() ? 0 : peak; }

// Four columns of one row. The row's output is sum / weight, and its log2-sum-exp is peak + log2(weight).
struct State {
  float4 sum;
  float peak, weight;

  static DEVICE State empty() { return {{0, 0, 0, 0}, -infinity(), 0}; }

  // `row` is in scratch memory.
  static DEVICE State load(u64 row, u32 dim, u32 column) {
    const float2 tail = load_fresh_float2(row + 4 * dim);
    return {load_fresh_float4(row + 4 * column), tail.x, tail.y};
  }

  // No word is stored as 0, so that a reader of zeroed memory can tell what has arrived.
  static DEVICE float mark(float x) { return __float_as_uint(x) == 0 ? -0.0f : x; }

  DEVICE void store_sum(u64 row, u32 column) const {
    store_fresh_float4(row + 4 * column, {mark(sum.x), mark(sum.y), mark(sum.z), mark(sum.w)});
  }

  // The padding is written too, because L2 would fetch a partly written sector from memory.
  DEVICE void store_tail(u64 row, u32 dim) const {
    store_fresh_float4(row + 4 * dim, {mark(peak), mark(weight), 0, 0});
  }

  DEVICE void store(u64 row, u32 dim, u32 column) const {
    store_sum(row, column);
    if (column == 0) store_tail(row, dim);
  }

  DEVICE void scale_sum(float factor) {
    sum = {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
  }

  DEVICE void add_sum(float4 other, float share) {
    sum = {sum.x + other.x * share, sum.y + other.y * share, sum.z + other.z * share,
           sum.w + other.w * share};
  }

  template <u32 kCount>
  DEVICE void absorb(const State (&others)[kCount]) {
    float highest = peak;
#pragma unroll
    for (const State& other : others) highest = fmaxf(highest, other.peak);
    const float reference = reference_of(highest), own = exp2_fast(peak - reference);
    scale_sum(own);
    peak = highest, weight *= own;
#pragma unroll
    for (const State& other : others) {
      const float share = exp2_fast(other.peak - reference);
      add_sum(other.sum, share);
      weight += other.weight * share;
    }
  }

  // Turns the sums into outputs and, if `lse` is an address, writes the row's natural log-sum-exp there.
  DEVICE void conclude(u64 lse) {
    constexpr float kLn2 = 0.6931471805599453f;
    scale_sum(weight == 0 ? 0 : reciprocal_fast(weight));
    if (lse) global<float>(lse) = (peak + log2_fast(weight)) * kLn2;
  }
};
