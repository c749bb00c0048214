// The kernels' parameters. `src/problem.rs` and `src/cuda/plan.rs` declare the same structs, and say what
// each field means. Packs and host code carry this file's hash.
#pragma once

#include "formats.cuh"

struct Plane {
  u64 base, outer, token, head;
};

struct Table {
  u64 base, row;
};

struct Side {
  Plane data, scales;
  Table pointers;
  float scale;
  u32 dim;
};

constexpr u32 kKeys = 0, kValues = 1;

struct Cache {
  Side sides[2];
  Format format;
  u32 kv_heads, pages, page_size, pages_per_request, v_in_k;
};

enum class Layout : u32 { kPaged, kDense, kPacked };

struct Requests {
  Table page_table;
  u64 lengths, cu_q_lens;
  Layout layout;
  u32 batch, capacity, q_tokens, shared_prefix, positions;
};

struct Rotation {
  Table cos_sin;
  u32 pairs, offset, interleaved, unused;
};

enum class Bias : u32 { kNone, kStandardAlibi, kSlopes };

struct Scoring {
  u64 slopes, sinks;
  float scale, soft_cap;
  u32 window;
  Bias bias;
};

struct Divisor {
  u32 magic, shift;
};

enum class Pass : u32 { kWhole, kPrefix, kSuffix };

struct Division {
  Pass pass;
  u32 first_request, requests;
  u32 forced_splits, spare_blocks, batch_invariant, least_split_keys;
  float merge_ratio;
  u32 slot_rows, prefix_parts, early_blocks, early_keys, handover_keys, bundle_shift;
};

enum class Fault : u32 { kLength, kQueryLengths, kPage, kSlot, kScale };

struct AttentionParams {
  Cache cache;
  Requests requests;
  Scoring scoring;
  Rotation rotation;
  Plane q, out, lse, new_kv[2];
  Format format;
  u32 heads;

  Division division;
  u64 counters, partials, prefix_states, faults;
  Divisor by_page_size, by_group, by_bundles;
  u32 group, query_tokens;
};

struct AppendParams {
  Cache cache;
  Plane new_kv[2];
  u64 slots;
  u32 slot_bytes, tokens;
  Format format;
  u32 unused;

  u64 faults;
};

struct MergeParams {
  Plane values, lses, out, lse;
  u32 rows, parts, heads, dim;
  Format format;
  u32 unused;
};

// A stored softmax state is a row's sums, then its peak and weight, padded to keep rows 16-byte aligned.
constexpr u32 kStateExtraFloats = 4;

static_assert(sizeof(AttentionParams) == 608 && sizeof(AppendParams) == 296 && sizeof(MergeParams) == 152);
