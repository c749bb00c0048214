// A block's query rows: who they are, their values, and how their scores are changed and masked.
// Scores are kept in log2 units throughout.
#pragma once

#include "rope.cuh"
#include "schedule.cuh"

constexpr float kLog2E = 1.4426950408889634f;

struct QueryRow {
  u32 request, token, head;
  int position;  // negative for a row that sees no keys
  float slope;
  // Turns the product of the staged query and a key's codes into a score.
  float factor;
  // Of the staged query, to take an integer key's zero out of that product.
  float sum;
};

DEVICE u32 kv_head_of(const AttentionParams& p, const QueryRow& row) {
  return divide(row.head << p.division.bundle_shift, p.by_group);
}

DEVICE float alibi_slope(const AttentionParams& p, u32 head) {
  if (p.scoring.bias == Bias::kNone) return 0;
  if (p.scoring.bias == Bias::kSlopes) return global<float>(p.scoring.slopes + 4 * head) * kLog2E;
  const u32 power = 1u << (31 - __clz(p.heads));
  const u32 steps = head < power ? 2 * (head + 1) : 2 * (head - power) + 1;
  return exp2_fast(-4.0f * steps * reciprocal_fast(power)) * kLog2E;
}

// All but the slope and the keys' scale, which are in tensors that the previous kernel may be writing. `row`
// counts from the block's first, and may be past its last.
DEVICE QueryRow identify_row(const AttentionParams& p, const Work& work, u32 row) {
  const u32 first_head = (work.kv_head >> p.division.bundle_shift) * p.group;
  if (row >= work.rows) return {0, 0, first_head, -1, 0, 0, 0};
  const u32 query = divide(work.first_row + row, p.by_group);
  const u32 head = first_head + (work.first_row + row - query * p.group);
  QueryToken owner{work.request_index, work.request.q_start + query, work.request.position_of(query)};
  if (p.division.pass == Pass::kPrefix) {
    Request request;
    owner = find_query_token(p, query, request);
  }
  return {owner.request, owner.token, head, owner.position, 0, p.scoring.scale * kLog2E, 0};
}

DEVICE void complete_row(const AttentionParams& p, QueryRow& row, float key_scale) {
  row.slope = alibi_slope(p, row.head), row.factor *= key_scale;
}

DEVICE QueryRow describe_row(const AttentionParams& p, const Work& work, u32 index, float key_scale) {
  QueryRow row = identify_row(p, work, index);
  complete_row(p, row, key_scale);
  return row;
}

// Where a query's row is, or 0 if the columns are to be zeros: it sees no keys, or they are past the head
// size.
DEVICE u64 query_source(const AttentionParams& p, const QueryRow& row, u32 column) {
  return row.position < 0 || column >= p.cache.sides[kKeys].dim
             ? 0
             : row_of(p.q, row.request, row.token, row.head);
}

DEVICE void load_query(const AttentionParams& p, const QueryRow& row, u32 column, Values& x) {
  const u64 source = query_source(p, row, column);
  rotate(p.format, source, column, source ? load_columns(p.format, source, column) : Chunk{}, p.rotation,
         source ? row.position : -1, x);
}

// Whether scores of `count` keys from `key` on can skip `adjust_score`.
DEVICE bool scores_are_plain(const AttentionParams& p, const Work& work, u32 key, u32 count) {
  return p.scoring.soft_cap == 0 && p.scoring.bias == Bias::kNone && key >= work.common_begin &&
         key + count <= work.common_end;
}

// Applies the soft cap, ALiBi and the mask.
DEVICE float adjust_score(const AttentionParams& p, float score, u32 key, u32 key_end, int position,
                          float slope) {
  if (p.scoring.soft_cap != 0) {
    // tanh by way of exp2, because tanh.approx is off by up to 2^-11 of the cap.
    const float growth = exp2_fast(2 * score * reciprocal_fast(p.scoring.soft_cap));
    score = p.scoring.soft_cap * kLog2E * (1 - 2 * reciprocal_fast(1 + growth));
  }
  const u32 distance = position - key;
  return distance < p.scoring.window && key < key_end ? score - slope * distance : -infinity();
}
