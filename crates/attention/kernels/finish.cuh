// From a block's softmax states to the output. A split unit's blocks leave their states in scratch memory,
// and the last to finish merges them in a fixed order, so no block waits for another and the bits never vary.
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

// `state_of(row, column)` gives the block's State for four columns. Rows have at most kDim columns.
template <u32 kThreads, u32 kDim, typename StateOf>
DEVICE void finish_block(const AttentionParams& p, const Work& work, const QueryRow* rows, StateOf state_of) {
  constexpr u32 kMergeBatch = 16;
  const u32 dim = p.cache.sides[kValues].dim;
  const bool prefix = p.division.pass == Pass::kPrefix;
  const bool split = work.splits > 1;
  if (split || prefix) {
    for_each_quad<kThreads, kDim>(work.rows, dim, [&](u32 row, u32 column) {
      if (prefix && rows[row].position < 0) return;
      const u64 target =
          prefix ? prefix_row(p, rows[row], work.split) : partial_row(p, work.slot + work.split, row);
      state_of(row, column).store(target, dim, column);
    });
    if (prefix) return;
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && arrive_last(p.counters + 4 * work.slot, work.splits))) return;
  }
  for_each_quad<kThreads, kDim>(work.rows, dim, [&](u32 row, u32 column) {
    State state = State::empty();
    if (split) {
      const u32 stride = p.division.slot_rows * state_row_bytes(p);
      absorb_stored<kMergeBatch>(state, partial_row(p, work.slot, row), stride, work.splits, dim, column);
    } else {
      state = state_of(row, column);
    }
    finish_row(p, rows[row], column, state);
  });
}
