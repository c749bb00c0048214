// From a block's softmax states to the output.
//
// Each block of a split unit zeroes its place in scratch memory as it starts. At its end it takes a ticket,
// then stores its state there. The holder of the last ticket merges the states in a fixed order, so the bits
// never vary. It may have to wait for one, but only from a block that is running and waits for nothing.
// Storing before the ticket would avoid that, but put a fence and the ticket's trip to L2 on the critical
// path.
#pragma once

#include "queries.cuh"
#include "state.cuh"

DEVICE u32 state_row_bytes(const AttentionParams& p) {
  return 4 * (p.cache.sides[kValues].dim + kStateExtraFloats);
}

DEVICE u64 partial_row(const AttentionParams& p, u32 slot, u32 row) {
  return p.partials + static_cast<u64>(slot * p.division.slot_rows + row) * state_row_bytes(p);
}

// The states that the prefix pass leaves for one query row lie together.
DEVICE u64 prefix_row(const AttentionParams& p, const QueryRow& row, u32 part) {
  const u32 token = p.requests.cu_q_lens ? row.token : row.request * p.requests.q_tokens + row.token;
  return p.prefix_states +
         static_cast<u64>((token * p.heads + row.head) * p.division.prefix_parts + part) * state_row_bytes(p);
}

// Loads kBatch states at a time, since each round costs a trip to L2.
template <u32 kBatch>
DEVICE void absorb_stored(State& state, u64 first, u32 stride, u32 count, u32 dim, u32 column) {
#pragma unroll 1
  for (u32 done = 0; done < count; done += kBatch, first += static_cast<u64>(kBatch) * stride) {
    State parts[kBatch];
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      parts[i] = done + i < count ? State::load(first + i * stride, dim, column) : State::empty();
    }
    state.absorb(parts);
  }
}

// Merges one row's stored states; with `await`, as they arrive. The whole warp takes part: lane i works out
// split i's share for all.
DEVICE void gather_splits(State& state, u64 first, u32 stride, u32 splits, u32 dim, u32 column, bool await) {
  constexpr u32 kBatch = 16;
  const auto is_set = [](float x) { return __float_as_uint(x) != 0; };
#pragma unroll 1
  for (u32 left = splits; left > 0;) {
    const u32 count = min(left, kBatch), own = lane_index() % kBatch;
    const float2 tail =
        own < count ? load_fresh_float2(first + own * stride + 4 * dim) : float2{-infinity(), -0.0f};
    float4 sums[kBatch];
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      if (i % 4 == 0 && i >= count) break;
      sums[i] = load_fresh_float4(first + 4 * column + static_cast<u64>(min(i, count - 1)) * stride);
    }
    State merged = state;
    merged.peak = fmaxf(state.peak, lanes_max<kBatch>(tail.x));
    const float reference = reference_of(merged.peak), kept = exp2_fast(state.peak - reference),
                share = exp2_fast(tail.x - reference);
    merged.scale_sum(kept);
    merged.weight = state.weight * kept + lanes_sum<kBatch>(tail.y * share);
    bool arrived = is_set(tail.x) & is_set(tail.y);
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      if (i % 4 == 0 && i >= count) break;
      merged.add_sum(sums[i], __shfl_sync(kAllLanes, share, i));
      arrived &= is_set(sums[i].x) & is_set(sums[i].y) & is_set(sums[i].z) & is_set(sums[i].w);
    }
    if (!__all_sync(kAllLanes, arrived || !await)) continue;
    state = merged, left -= count, first += static_cast<u64>(kBatch) * stride;
  }
}

// `state` covers all of the row's keys. The caller with the row's first columns writes its log-sum-exp.
DEVICE void conclude_row(const AttentionParams& p, const QueryRow& row, bool first, State& state) {
  if (p.scoring.sinks) {
    state.absorb<1>({{{0, 0, 0, 0}, global<float>(p.scoring.sinks + 4 * row.head) * kLog2E, 1}});
  }
  state.conclude(p.lse.base && first ? row_of(p.lse, row.request, row.token, row.head) : 0);
}

DEVICE u64 output_row(const AttentionParams& p, const QueryRow& row) {
  return row_of(p.out, row.request, row.token, row.head);
}

DEVICE bool has_prefix_states(const AttentionParams& p, const QueryRow& row) {
  return p.division.pass == Pass::kSuffix && row.position >= 0;
}

// For a lone thread, whose `state` covers all of the keys of this pass.
DEVICE void finish_row(const AttentionParams& p, const QueryRow& row, u32 column, State state) {
  if (has_prefix_states(p, row)) {
    absorb_stored<4>(state, prefix_row(p, row, 0), state_row_bytes(p), p.division.prefix_parts,
                     p.cache.sides[kValues].dim, column);
  }
  conclude_row(p, row, column == 0, state);
  store_four_floats(p.format, output_row(p, row), column, state.sum);
}

// A warp's lanes have neighbouring quads of one row.
template <u32 kThreads, u32 kDim, typename Body>
DEVICE void for_each_quad(u32 rows, Body body) {
  constexpr u32 kRowWarps = (kDim / 4 + kWarpSize - 1) / kWarpSize;
#pragma unroll 1
  for (u32 job = uniform_warp_index(); job < rows * kRowWarps; job += kThreads / kWarpSize) {
    body(job / kRowWarps, 4 * (job % kRowWarps * kWarpSize + lane_index()));
  }
}

DEVICE bool merges_splits(const AttentionParams& p, const Work& work) {
  return work.splits > 1 && p.division.pass != Pass::kPrefix;
}

// The block's last warp, which has the least else to do, zeroes its place and later takes the ticket.
template <u32 kThreads>
DEVICE void clear_split_state(const AttentionParams& p, const Work& work) {
  if (uniform_warp_index() != kThreads / kWarpSize - 1 || !merges_splits(p, work)) return;
  const u64 state = partial_row(p, work.slot + work.split, 0);
  const u32 bytes = work.rows * state_row_bytes(p);
#pragma unroll 1
  for (u32 offset = 0; offset < bytes; offset += 16 * kWarpSize) {
    if (offset + 16 * lane_index() < bytes) store_fresh_float4(state + offset + 16 * lane_index(), {});
  }
  __syncwarp();
  release_writes();
}

// `state_of(row, column)` gives the block's State for four columns. Rows have at most kDim columns.
template <u32 kThreads, u32 kDim, typename StateOf>
DEVICE void finish_block(const AttentionParams& p, const Work& work, const QueryRow* rows, StateOf state_of) {
  const u32 dim = p.cache.sides[kValues].dim, count = work.rows, splits = work.splits;
  const bool prefix = p.division.pass == Pass::kPrefix;
  if (splits > 1 || prefix) {
    const bool last = !prefix && threadIdx.x == kThreads - 1 &&
                      take_ticket(p.counters + 4 * work.slot, splits) == splits - 1;
    for_each_quad<kThreads, kDim>(count, [&](u32 row, u32 column) {
      if (column >= dim || (prefix && rows[row].position < 0)) return;
      const u64 target =
          prefix ? prefix_row(p, rows[row], work.split) : partial_row(p, work.slot + work.split, row);
      state_of(row, column).store(target, dim, column);
    });
    if (prefix || !__syncthreads_or(last)) return;
  }
  for_each_quad<kThreads, kDim>(count, [&](u32 row, u32 column) {
    const u32 within = min(column, dim - 4);
    State state = splits > 1 ? State::empty() : state_of(row, within);
    // The unit's splits, then the prefix's, through one copy of the code.
#pragma unroll 1
    for (u32 source = splits == 1; source < 1 + has_prefix_states(p, rows[row]); ++source) {
      const u64 first = source ? prefix_row(p, rows[row], 0) : partial_row(p, work.slot, row);
      const u32 stride = (source ? 1 : p.division.slot_rows) * state_row_bytes(p);
      gather_splits(state, first, stride, source ? p.division.prefix_parts : splits, dim, within,
                    source == 0);
    }
    conclude_row(p, rows[row], column == 0, state);
    if (column < dim) store_four_floats(p.format, output_row(p, rows[row]), column, state.sum);
  });
}

DEVICE bool has_nothing_to_merge(const AttentionParams& p, const Work& work) {
  return p.division.pass == Pass::kPrefix || (p.division.pass == Pass::kWhole && work.splits == 1);
}

// The quick way for a warp with up to 32 rows and nothing to merge: each lane does one row's bookkeeping. A
// state is kDim sums, still to be multiplied by `unit`, then the peak and the weight.
template <u32 kDim, u32 kStride>
DEVICE void finish_warp(const AttentionParams& p, const Work& work, const QueryRow* rows,
                        const float (*states)[kStride], int count, float unit) {
  const u32 dim = p.cache.sides[kValues].dim, lane = lane_index();
  const bool prefix = p.division.pass == Pass::kPrefix;
  State own = State::empty();
  u64 own_target = 0;
  if (static_cast<int>(lane) < count && !(prefix && rows[lane].position < 0)) {
    own = {{unit}, states[lane][kDim], states[lane][kDim + 1]};
    own_target = prefix ? prefix_row(p, rows[lane], work.split) : output_row(p, rows[lane]);
    prefix ? own.store_tail(own_target, dim) : conclude_row(p, rows[lane], true, own);
  }
#pragma unroll 4
  for (int row = 0; row < count; ++row) {
    const u64 target = __shfl_sync(kAllLanes, own_target, row);
    const float factor = __shfl_sync(kAllLanes, own.sum.x, row);
#pragma unroll
    for (u32 first = 0; first < kDim; first += 4 * kWarpSize) {
      const u32 column = first + 4 * lane;
      if (column >= dim || target == 0) continue;
      State part{*reinterpret_cast<const float4*>(&states[row][column])};
      part.scale_sum(factor);
      prefix ? part.store_sum(target, column) : store_four_floats(p.format, target, column, part.sum);
    }
  }
}
