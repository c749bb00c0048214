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

DEVICE float alibi_slope(const AttentionParams& p, u32 head) {
  if (p.scoring.bias == Bias::kNone) return 0;
  if (p.scoring.bias == Bias::kSlopes) return global<float>(p.scoring.slopes + 4 * head) * kLog2E;
  const u32 power = 1u << (31 - __clz(p.heads));
  const u32 steps = head < power ? 2 * (head + 1) : 2 * (head - power) + 1;
  return exp2_fast(-4.0f * steps * reciprocal_fast(power)) * kLog2E;
}

// `row` counts from the block's first, and may be past its last.
DEVICE QueryRow describe_row(const AttentionParams& p, const Work& work, u32 row, float key_scale) {
  if (row >= work.rows) return {0, 0, 0, -1, 0, 0, 0};
  const u32 query = divide(work.first_row + row, p.by_group);
  const u32 head = work.kv_head * p.group + (work.first_row + row - query * p.group);
  QueryToken owner{work.request_index, work.request.q_start + query, work.request.position_of(query)};
  if (p.division.pass == Pass::kPrefix) {
    Request request;
    owner = find_query_token(p, query, request);
  }
  return {owner.request,
          owner.token,
          head,
          owner.position,
          alibi_slope(p, head),
          p.scoring.scale * kLog2E * key_scale,
          0};
}

// Eight columns of a query, on their way from memory. They are zeros for a row that sees no keys, and past
// the head size.
struct QueryColumns {
  u64 source = 0;
  Chunk columns = {};

  // `format` is q's, passed apart in case the caller knows it at compile time.
  DEVICE QueryColumns(const AttentionParams& p, Format format, const QueryRow& row, u32 column) {
    if (row.position < 0 || column >= p.cache.sides[kKeys].dim) return;
    source = row_of(p.q, row.request, row.token, row.head);
    columns = load_columns(format, source, column);
  }

  DEVICE void finish(const AttentionParams& p, Format format, const QueryRow& row, u32 column,
                     Values& x) const {
    rotate(format, source, column, columns, p.rotation, source ? row.position : -1, x);
  }
};

DEVICE void load_query(const AttentionParams& p, const QueryRow& row, u32 column, Values& x) {
  QueryColumns(p, p.format, row, column).finish(p, p.format, row, column, x);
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
