// Stages a block's queries in shared memory, as tensor-core operands for a cache in kFormat.
#pragma once

#include "operands.cuh"
#include "queries.cuh"

// Eight columns of a query. Chunks count along the block's rows. The steps are apart so that the first can
// run before the previous kernel ends, and other work can be started between the last two.
template <Format kFormat, u32 kDim>
class QueryChunk {
  using Cached = Operands<kFormat>;
  static constexpr u32 kRowLanes = kDim / kChunk;

  const AttentionParams& p;
  u32 index, column;
  QueryRow row;
  u64 source;
  Chunk columns;

 public:
  DEVICE QueryChunk(const AttentionParams& p) : p(p) {}

  DEVICE void aim(const Work& work, u32 chunk) {
    index = chunk / kRowLanes, column = chunk % kRowLanes * kChunk;
    row = identify_row(p, work, index);
    source = query_source(p, row, column);
    compute_now(source);
  }

  DEVICE void load() { columns = source ? load_columns(format(), source, column) : Chunk{}; }

  // Whole warps must call it.
  DEVICE void stage(u8* queries, QueryRow* rows, u32 count) {
    Values x;
    rotate(format(), source, column, columns, p.rotation, source ? row.position : -1, x);
    if constexpr (Cached::kParts > 1) fit_f16(x);
    if (index >= count) return;
      // Elements kParts apart are neighbours once staged.
#pragma unroll
    for (u32 pair = 0; pair < kChunk / 2; ++pair) {
      const u32 part = pair % Cached::kParts, i = pair / Cached::kParts * 2 * Cached::kParts + part;
      const u32 staged = Cached::staged_column(column + i);
      const float weight = Cached::query_weight(part);
      u8* target = &queries[swizzled<2 * kDim>(index, staged / 8) + staged % 8 * 2];
      *reinterpret_cast<u32*>(target) =
          narrow_pair(Cached::kCompute, x[i] * weight, x[i + Cached::kParts] * weight);
    }
    if (column != 0) return;
    complete_row(p, row,
                 head_scale(p.cache, kFormat, kKeys, kv_head_of(p, row), p.faults) * Cached::kKeyUnit);
    rows[index] = row;
  }

 private:
  DEVICE Format format() const {
    return Cached::kParts == 1 ? kFormat : p.format == Format::kF16 ? Format::kF16 : Format::kBf16;
  }

  // A quantised cache is multiplied in f16, so a query of either type is scaled by a power of two to suit.
  DEVICE void fit_f16(Values& x) {
    float largest = 0x1p-100f;
#pragma unroll
    for (float value : x) largest = fmaxf(largest, fabsf(value));
    const u32 exponent = min(__float_as_uint(lanes_max<kRowLanes>(largest)) >> 23, 253u);
    row.factor *= __uint_as_float((exponent - 8) << 23);
#pragma unroll
    for (float& value : x) value *= __uint_as_float((262 - exponent) << 23), row.sum += value;
    if constexpr (is_integer(kFormat)) row.sum = lanes_sum<kRowLanes>(row.sum) / Cached::kKeyUnit;
  }
};

// The quick way for many 16-bit rows, when they are aligned and need no rotation.
DEVICE bool can_copy_queries(const AttentionParams& p) {
  return p.rotation.pairs == 0 && (p.q.base | p.q.outer | p.q.token | p.q.head) % 16 == 0;
}

// Each warp copies kWarpRows rows, as part of its next group of copies.
template <u32 kDim, u32 kWarpRows>
DEVICE void copy_queries(const AttentionParams& p, const Work& work, u8* queries, QueryRow* rows) {
  static_assert(kWarpRows <= kWarpSize);
  constexpr u32 kRowLanes = 8;
  const u32 first = warp_index() * kWarpRows, lane_row = lane_index() / kRowLanes,
            lane_piece = lane_index() % kRowLanes;
  const QueryRow own = describe_row(p, work, first + lane_index() % kWarpRows, 1);
  if (lane_index() < kWarpRows) rows[first + lane_index()] = own;
  const u64 own_source = query_source(p, own, 0);
  const u32 target = shared_address(queries) + swizzled<2 * kDim>(first + lane_row, lane_piece);
#pragma unroll
  for (u32 row = 0; row < kWarpRows; row += kWarpSize / kRowLanes) {
    const u64 source = __shfl_sync(kAllLanes, own_source, row + lane_row);
#pragma unroll
    for (u32 piece = 0; piece < kDim / kChunk; piece += kRowLanes) {
      const bool wanted = source != 0 && (lane_piece + piece) * kChunk < p.cache.sides[kKeys].dim;
      copy_16_async(moved<2 * kDim>(target, row, piece), source + 16 * (lane_piece + piece), wanted);
    }
  }
}
