// From a block's softmax states to the output.
//
// A split unit's blocks each take a ticket, then store their states in zeroed scratch memory. The holder of
// the last ticket merges them in a fixed order, so the bits never vary, and zeroes the memory again. It may
// have to wait for a state, but only from a block that is running and waits for nothing. A fence before the
// ticket would avoid that, at the cost of two more trips to L2.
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

// Loads kBatch states at a time, since each round costs a trip to L2. With kAwait they may be still on their
// way.
template <u32 kBatch, bool kAwait = false>
DEVICE void absorb_stored(State& state, u64 first, u32 stride, u32 count, u32 dim, u32 column) {
#pragma unroll 1
  for (u32 done = 0; done < count;) {
    State parts[kBatch];
    bool arrived = true;
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      parts[i] = done + i < count ? State::load(first + i * stride, dim, column) : State::empty();
    }
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) arrived &= done + i >= count || parts[i].has_arrived();
    if (kAwait && !arrived) continue;
    state.absorb(parts);
    done += kBatch, first += static_cast<u64>(kBatch) * stride;
  }
}

// `state` covers all of the keys of this pass.
DEVICE void finish_row(const AttentionParams& p, const QueryRow& row, u32 column, State state) {
  if (p.division.pass == Pass::kSuffix && row.position >= 0) {
    absorb_stored<4>(state, prefix_row(p, row, 0), state_row_bytes(p), p.division.prefix_parts,
                     p.cache.sides[kValues].dim, column);
  }
  if (p.scoring.sinks)
    state.absorb<1>({{{0, 0, 0, 0}, global<float>(p.scoring.sinks + 4 * row.head) * kLog2E, 1}});
  const u64 lse = p.lse.base ? row_of(p.lse, row.request, row.token, row.head) : 0;
  state.write(p.format, row_of(p.out, row.request, row.token, row.head), lse, column);
}

template <u32 kThreads, u32 kDim, typename Body>
DEVICE void for_each_quad(u32 rows, u32 dim, Body body) {
#pragma unroll 1
  for (u32 quad = threadIdx.x; quad < rows * (kDim / 4); quad += kThreads) {
    const u32 row = quad / (kDim / 4), column = quad % (kDim / 4) * 4;
    if (column < dim) body(row, column);
  }
}

DEVICE bool merges_splits(const AttentionParams& p, const Work& work) {
  return work.splits > 1 && p.division.pass != Pass::kPrefix;
}

// Call it once the whole block has finished with its keys, and as soon as may be: the answer takes a trip to
// L2.
DEVICE u32 take_split_ticket(const AttentionParams& p, const Work& work) {
  return threadIdx.x == 0 && merges_splits(p, work) ? take_ticket(p.counters + 4 * work.slot, work.splits)
                                                    : 0;
}

#ifndef MERGE_BATCH
#define MERGE_BATCH 8
#endif
// `state_of(row, column)` gives the block's State for four columns. Rows have at most kDim columns.
template <u32 kThreads, u32 kDim, typename StateOf>
DEVICE void finish_block(const AttentionParams& p, const Work& work, const QueryRow* rows, u32 ticket,
                         StateOf state_of) {
  constexpr u32 kMergeBatch = MERGE_BATCH;
  const u32 dim = p.cache.sides[kValues].dim, stride = p.division.slot_rows * state_row_bytes(p);
  const bool prefix = p.division.pass == Pass::kPrefix, split = work.splits > 1;
  if (split || prefix) {
    for_each_quad<kThreads, kDim>(work.rows, dim, [&](u32 row, u32 column) {
      if (prefix && rows[row].position < 0) return;
      const u64 target =
          prefix ? prefix_row(p, rows[row], work.split) : partial_row(p, work.slot + work.split, row);
      state_of(row, column).store(target, dim, column);
    });
    if (prefix || !__syncthreads_or(ticket == work.splits - 1)) return;
  }
  for_each_quad<kThreads, kDim>(work.rows, dim, [&](u32 row, u32 column) {
    State state = State::empty();
    if (split) {
      absorb_stored<kMergeBatch, true>(state, partial_row(p, work.slot, row), stride, work.splits, dim,
                                       column);
    } else {
      state = state_of(row, column);
    }
    finish_row(p, rows[row], column, state);
  });
  if (!split) return;
  __syncthreads();
  const u64 states = partial_row(p, work.slot, 0);
#pragma unroll 4
  for (u32 offset = 16 * threadIdx.x; offset < work.splits * stride; offset += 16 * kThreads)
    store_fresh_float4(states + offset, {});
}
