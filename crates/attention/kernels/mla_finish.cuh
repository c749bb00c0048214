// From a latent-attention block's softmax states to the output.
//
// A split unit's states come to megabytes, too much for one block to merge. So each block that knows all of
// the unit's blocks to have started stays, waits for their states, and merges a share. The last to start
// always knows. No block waits for one that is not running, and a sum's order depends only on the number of
// splits.
#pragma once

#include "finish.cuh"

constexpr u32 kValueDim = 512, kRowQuads = kValueDim / 4, kLaneQuads = kRowQuads / kWarpSize;
constexpr u32 kWarps = THREADS / kWarpSize;

// A row's sums, then its peak and weight. The padding spreads a fragment's rows over the banks.
using StateRow = float[kValueDim + 8];

// The blocks that merge a unit, and this one's place among them.
struct Mergers {
  u32 rank, count;
};

// A split unit's two counters, kept by the block's first thread. Each word holds two counts of 16 bits: the
// blocks that have started and the mergers that have left; the blocks that have stored their states and those
// that stay.
// It lives in shared memory.
class Rendezvous {
  static constexpr u32 kHigh = 1 << 16;
  bool stays;
  Mergers mergers;

  static DEVICE bool is_keeper() { return threadIdx.x == 0; }
  static DEVICE u64 counter(const AttentionParams& p, const Work& work, u32 word) {
    return p.counters + 4 * (work.slot + word);
  }

 public:
  static DEVICE void start(const AttentionParams& p, const Work& work) {
    if (is_keeper() && merges_splits(p, work)) add_one(counter(p, work, 0));
  }

  // Counts the blocks that have started. Counting early in a block's life keeps it from waiting for a later
  // wave.
  static DEVICE u32 count_started(const AttentionParams& p, const Work& work) {
    return is_keeper() && merges_splits(p, work) ? load_fresh_u32(counter(p, work, 0)) : 0;
  }

  DEVICE void decide(const Work& work, u32 started) {
    if (is_keeper()) stays = started == work.splits;
  }

  // Called by the whole block once it has stored its states. The count is 0 for a block that does not stay.
  DEVICE Mergers meet(const AttentionParams& p, const Work& work) {
    __syncthreads();
    if (is_keeper()) {
      const u32 own = stays ? kHigh + 1 : 1, before = add_in_order(counter(p, work, 1), own);
      u32 stored = before + own;
      while (stays && stored % kHigh != work.splits) stored = load_in_order(counter(p, work, 1));
      mergers = {before / kHigh, stays ? stored / kHigh : 0};
    }
    __syncthreads();
    return mergers;
  }

  // Leaves, and calls `merge` while that is counted. The last merger to leave zeroes the counters.
  template <typename Merge>
  DEVICE void leave(const AttentionParams& p, const Work& work, Merge merge) const {
    const u32 before = is_keeper() ? atomicAdd(&global<u32>(counter(p, work, 0)), kHigh) : 0;
    merge();
    if (is_keeper() && before / kHigh == mergers.count - 1)
      global<u32>(counter(p, work, 0)) = global<u32>(counter(p, work, 1)) = 0;
  }
};

// Writes a warp's sums for the columns from `first_column` on, in the first `count` of its 16 rows.
template <typename Softmax, u32 kTiles>
DEVICE void unload_sums(const float (&sums)[kTiles][4], StateRow* states, int count, u32 first_column) {
#pragma unroll
  for (u32 half = 0; half < 2; ++half) {
    const int row = Softmax::row_of_half(half);
    if (row >= count) continue;
    float2* pairs = reinterpret_cast<float2*>(states[row] + first_column) + lane_index() % 4;
#pragma unroll
    for (u32 tile = 0; tile < kTiles; ++tile) {
      pairs[4 * tile] = {sums[tile][2 * half] / Softmax::kBoost, sums[tile][2 * half + 1] / Softmax::kBoost};
    }
  }
}

// Writes the peaks and weights of a warp's 16 rows.
template <typename Softmax>
DEVICE void unload_weights(const Softmax& softmax, StateRow* states) {
#pragma unroll
  for (u32 half = 0; half < 2; ++half) {
    const float4 tail{softmax.peak[half], lanes_sum<4>(softmax.weight[half]), 0, 0};
    if (lane_index() % 4 == 0)
      *reinterpret_cast<float4*>(states[Softmax::row_of_half(half)] + kValueDim) = tail;
  }
}

// A warp that has a whole row gives each lane these columns.
DEVICE u32 lane_column(u32 quad) { return 4 * (quad * kWarpSize + lane_index()); }

DEVICE void store_states(u64 target, const StateRow& states) {
  const auto copy = [&](u32 column) {
    global<float4>(target + 4 * column) = *reinterpret_cast<const float4*>(states + column);
  };
#pragma unroll
  for (u32 quad = 0; quad < kLaneQuads; ++quad) copy(lane_column(quad));
  if (lane_index() == 0) copy(kValueDim);
}

// Writes a warp's row. Without sinks or a prefix, its quads share all but their stores.
DEVICE void finish_whole_row(const AttentionParams& p, const QueryRow row, State (&states)[kLaneQuads]) {
  if (p.division.pass == Pass::kSuffix || p.scoring.sinks) {
#pragma unroll 1
    for (u32 quad = 0; quad < kLaneQuads; ++quad) {
      finish_row(p, row, lane_column(quad), states[0]);
#pragma unroll
      for (u32 i = 1; i < kLaneQuads; ++i) states[i - 1] = states[i];
    }
    return;
  }
  const u64 out = row_of(p.out, row.request, row.token, row.head);
  const u64 lse = p.lse.base ? row_of(p.lse, row.request, row.token, row.head) : 0;
#pragma unroll
  for (u32 quad = 0; quad < kLaneQuads; ++quad) {
    states[quad].conclude(quad == 0 && lane_column(quad) == 0 ? lse : 0);
    store_four_floats(static_cast<Format>(CACHE), out, lane_column(quad), states[quad].sum);
  }
}

constexpr u32 kFewSplits = 4;

// A warp takes a row, with all of its loads in flight at once.
DEVICE void merge_few(const AttentionParams& p, const Work& work, const QueryRow* rows, Mergers mergers) {
  const u32 splits = work.splits, stride = p.division.slot_rows * state_row_bytes(p);
#pragma unroll 1
  for (u32 row = mergers.rank * kWarps + warp_index(); row < work.rows; row += mergers.count * kWarps) {
    State parts[kLaneQuads][kFewSplits], states[kLaneQuads];
#pragma unroll
    for (u32 split = 0; split < kFewSplits; ++split) {
      const u64 stored = partial_row(p, work.slot, row) + split * stride;
      const float2 tail = split < splits ? load_fresh_float2(stored + 4 * kValueDim) : float2{-infinity(), 0};
#pragma unroll
      for (u32 quad = 0; quad < kLaneQuads; ++quad) {
        const float4 sum = split < splits ? load_fresh_float4(stored + 4 * lane_column(quad)) : float4{};
        parts[quad][split] = {sum, tail.x, tail.y};
      }
    }
#pragma unroll
    for (u32 quad = 0; quad < kLaneQuads; ++quad) (states[quad] = State::empty()).absorb(parts[quad]);
    finish_whole_row(p, rows[row], states);
  }
}

// A quad has as many lanes as it takes to load all of its states at once, MERGE_BATCH to a lane.
DEVICE void merge_many(const AttentionParams& p, const Work& work, const QueryRow* rows, Mergers mergers) {
  const u32 lane_bits = min(32 - __clz((work.splits - 1) / MERGE_BATCH), 4);
  const u32 warp_quads = kWarpSize >> lane_bits, part = lane_index() >> (5 - lane_bits);
  const u32 stride = p.division.slot_rows * state_row_bytes(p) << lane_bits;
  const u32 count = ((work.splits - 1 - part) >> lane_bits) + 1;
#pragma unroll 1
  for (u32 job = warp_index() * mergers.count + mergers.rank; job * warp_quads < work.rows * kRowQuads;
       job += kWarps * mergers.count) {
    const u32 quad = job * warp_quads + (lane_index() & (warp_quads - 1));
    const u32 row = quad / kRowQuads, column = quad % kRowQuads * 4;
    State state = State::empty();
    absorb_stored<MERGE_BATCH>(state, partial_row(p, work.slot + part, row), stride, count, kValueDim,
                               column);
#pragma unroll 1
    for (u32 distance = warp_quads; distance < kWarpSize; distance *= 2) {
      const auto other = [&](float x) { return __shfl_xor_sync(kAllLanes, x, distance); };
      const float4 sum{other(state.sum.x), other(state.sum.y), other(state.sum.z), other(state.sum.w)};
      state.absorb<1>({{sum, other(state.peak), other(state.weight)}});
    }
    if (part == 0) finish_row(p, rows[row], column, state);
  }
}

DEVICE void finish_states(const AttentionParams& p, const Work& work, const QueryRow* rows,
                          const StateRow* states, Rendezvous& rendezvous) {
  const u32 count = work.rows;
  if (merges_splits(p, work)) {
    const u64 first = partial_row(p, work.slot + work.split, 0);
#pragma unroll 2
    for (u32 row = warp_index(); row < count; row += kWarps)
      store_states(first + row * state_row_bytes(p), states[row]);
    const Mergers mergers = rendezvous.meet(p, work);
    if (mergers.count == 0) return;
    return rendezvous.leave(p, work, [&] {
      work.splits <= kFewSplits ? merge_few(p, work, rows, mergers) : merge_many(p, work, rows, mergers);
    });
  }
#pragma unroll 1
  for (u32 row = warp_index(); row < count; row += kWarps) {
    if (p.division.pass == Pass::kPrefix) {
      if (rows[row].position >= 0) store_states(prefix_row(p, rows[row], work.split), states[row]);
      continue;
    }
    const float* stored = states[row];
    State own[kLaneQuads];
#pragma unroll
    for (u32 quad = 0; quad < kLaneQuads; ++quad) {
      own[quad] = {*reinterpret_cast<const float4*>(stored + lane_column(quad)), stored[kValueDim],
                   stored[kValueDim + 1]};
    }
    finish_whole_row(p, rows[row], own);
  }
}
