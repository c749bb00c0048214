// Writing new tokens to the cache. One warp writes one row.
#pragma once

#include "rope.cuh"
#include "schedule.cuh"

// NVRTC 12.9 and 13.0 fail at random, for SM 100 and later, on `new_kv[side]` with a run-time side.
DEVICE u64 new_row_of(const Plane (&new_kv)[2], u32 side, u32 request, u32 token, u32 head) {
  return side == kKeys ? row_of(new_kv[kKeys], request, token, head)
                       : row_of(new_kv[kValues], request, token, head);
}

struct NewRow {
  Format format;
  u64 source;
  u32 side, head;
  int position;  // negative for no rotation
  bool wanted = true;
};

// `stored` is the cache's format, passed apart so that a kernel built for one format has code for that alone.
// `page` is first used after the row has been loaded, so that the two trips to memory overlap.
DEVICE void store_row(const Cache& cache, Format stored, PageEntry page, u32 place, const NewRow& row,
                      const Rotation& rotation, u64 faults) {
  const auto target = [&] { return locate_row(cache, row.side, page, place, row.head); };
  const u32 dim = cache.sides[row.side].dim;
  Affine affine{0, head_scale(cache, stored, row.side, row.head, faults)};
  if (!is_good_scale(affine.scale)) return;
  float least = infinity(), most = -infinity();
  // Integer formats take a first pass to find the row's range.
#pragma unroll 1
  for (bool measuring = is_integer(stored);; measuring = false) {
#pragma unroll 1
    for (u32 column = lane_index() * kChunk; column < dim; column += kWarpSize * kChunk) {
      Values x;
      rotate(row.format, row.source, column, load_columns(row.format, row.source, column), rotation,
             row.position, x);
      if (measuring) {
#pragma unroll
        for (u32 i = 0; i < kChunk; ++i) least = fminf(least, x[i]), most = fmaxf(most, x[i]);
      } else if (!row.wanted) {
        break;
      } else if (!is_good_page(cache, page)) {
        raise_fault(faults, Fault::kPage);
      } else {
        store_chunk(target().data + column / kChunk * bits_of(stored), bits_of(stored),
                    encode(stored, x, affine));
      }
    }
    if (!measuring) return;
    affine = fit_range(stored, -lanes_max(-least), lanes_max(most));
    if (lane_index() < 2 && row.wanted && is_good_page(cache, page)) {
      global<float>(target().affine + 4 * lane_index()) = lane_index() ? affine.scale : affine.zero;
    }
  }
}

// Stores a query token's own key or value at its position.
DEVICE void store_own_row(const AttentionParams& p, Format stored, const Request& request, QueryToken owner,
                          u32 side, u32 head, bool wanted = true) {
  const u32 token = request.start + owner.position;
  const PageEntry page = fetch_page(p, owner.request, token);

  const NewRow row{bits_of(stored) >= 16 ? stored : p.format,
                   new_row_of(p.new_kv, side, owner.request, owner.token, head),
                   side,
                   head,
                   side == kKeys ? owner.position : -1,
                   wanted};
  store_row(p.cache, stored, page, place_in_page(p, token), row, p.rotation, p.faults);
}

// The first of a block's keys that is new, or no less than their end.
DEVICE u32 first_new_key(const AttentionParams& p, const Work& work) {
  if (p.new_kv[kKeys].base == 0 || p.division.pass == Pass::kPrefix) return work.key_end;
  return max(work.request.position_of(0), static_cast<int>(work.key_begin));
}

// The fused step: a block stores the new tokens among its own keys before it reads them, so it waits for no
// other. Blocks that share keys store the same bytes. If `work` is a `guess` at a request that has since
// changed, nothing is stored. The last warps go first, as the first have queries to stage.
template <u32 kThreads>
DEVICE void start_storing_new_tokens(const AttentionParams& p, Format stored, const Work& work, bool guess) {
  constexpr u32 kWarps = kThreads / kWarpSize;
  const Request& request = work.request;
  const u32 first = first_new_key(p, work), shift = p.division.bundle_shift;
#pragma unroll 1
  for (u32 job = kWarps - 1 - uniform_warp_index(); job < 2 * (work.key_end - first) << shift;
       job += kWarps) {
    if (p.new_kv[job % 2].base == 0) continue;
    const RequestBounds planned{request.start, request.start + request.length, request.q_start,
                                request.q_start + request.q_tokens};
    const bool stale = guess && fetch_bounds(p.requests, work.request_index) != planned;
    const int position = first + (job / 2 >> shift);
    const QueryToken owner{work.request_index, request.q_start + (position - request.position_of(0)),
                           position};
    store_own_row(p, stored, request, owner, job % 2, work.kv_head + bundle_member(p, job / 2), !stale);
  }
}

template <u32 kThreads>
DEVICE void store_new_tokens(const AttentionParams& p, Format stored, const Work& work) {
  if (first_new_key(p, work) >= work.key_end) return;
  start_storing_new_tokens<kThreads>(p, stored, work, false);
  __syncthreads();
}
