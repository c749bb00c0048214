// Gives each block its share of the batch, from lengths that only the device knows.
//
// A unit is one KV head of one request, or one bundle of them, for up to kRows query rows. Every unit gets a
// block, and the launch's spare blocks go to the longest units, in proportion, as further splits of their
// keys. Each block works this out alone.
#pragma once

#include "paging.cuh"
#include "warp.cuh"

// A bundle's rows of the cache are taken token by token: this gives the head, within the bundle, of row
// `index`.
DEVICE u32 bundle_member(const AttentionParams& p, u32 index) {
  return index & ((1u << p.division.bundle_shift) - 1);
}

// As a Scheduler's kRows, leaves the rows of a block to the host's plan.
constexpr u32 kPlannedRows = 0;

struct Work {
  Request request;
  u32 request_index;
  u32 kv_head;  // the first of its bundle
  // Row r is query token r / group, head r % group. A block with no rows has nothing to do.
  u32 first_row, rows;
  // This split's keys, and those that all of the rows see.
  u32 key_begin, key_end, common_begin, common_end;
  u32 split, splits;
  u32 slot;  // of split 0's partial result, and of the unit's counter
};

template <u32 kThreads>
struct ScheduleMemory {
  float weights[kThreads / kWarpSize];
  u32 blocks[kThreads / kWarpSize], slots[kThreads / kWarpSize];
};

// Each thread looks after one of the launch's requests. Splits are multiples of kTile keys. `memory` and
// `work` are shared.
//
// A block that starts before the previous kernel has ended plans from lengths that may be stale. That plan is
// a guess, good for warming L2, and is made again unless the lengths turn out to be the same.
template <u32 kThreads, u32 kRows, u32 kTile>
struct Scheduler {
  const AttentionParams& p;
  ScheduleMemory<kThreads>& memory;
  Work& work;
  RequestBounds planned = {};
  bool planned_badly = false;

  // Fills in `work`, and returns once the previous kernel has ended. `memory` is then free.
  DEVICE void run() {
    bool settled = !may_guess();
    if (settled) take_turn();
#pragma unroll 1
    for (;; settled = true) {
      plan(settled);
      if (settled) return;
      prefetch();
      take_turn();
      if (!__syncthreads_or(is_stale(fetch()))) return;
    }
  }

  // A stale page pointer could be any address, whereas a stale page number is checked against the cache's
  // size.
  DEVICE bool may_guess() const {
    return kStartsEarly && blockIdx.x < p.division.early_blocks && !has_page_pointers(p.cache);
  }

  DEVICE RequestBounds fetch() const {
    return threadIdx.x < p.division.requests ? fetch_bounds(p.requests, own_request()) : RequestBounds{};
  }

  // A bad request is planned again too, so that its fault is reported.
  DEVICE bool is_stale(RequestBounds now) const { return now != planned || planned_badly; }

  DEVICE void plan(bool report) {
    constexpr u32 kWarps = kThreads / kWarpSize;
    planned = fetch();
    Request request{};
    if (threadIdx.x < p.division.requests) {
      request = check_bounds(p.requests, own_request(), planned, [&](Fault fault) {
        planned_badly = true;
        if (report) raise_fault(p.faults, fault);
      });
      // To the prefix pass, the whole batch's queries are one request that sees all of the prefix.
      if (p.division.pass == Pass::kPrefix)
        request = {0, min(request.length, p.requests.shared_prefix), 0, p.query_tokens};
    }
    float weight = lanes_sum(weight_of(request));
    if (lane_index() == 0) memory.weights[warp_index()] = weight;
    if (threadIdx.x == 0) work = {};
    __syncthreads();

    weight = 0;
#pragma unroll
    for (u32 warp = 0; warp < kWarps; ++warp) weight += memory.weights[warp];
    const u32 own_block = blockIdx.x, grid_blocks = gridDim.x, splits = splits_of(request, weight);
    // Overlapping query bounds can ask for any number; the clamp keeps the sum from wrapping.
    const u32 blocks = min(units_of(request) * splits, grid_blocks + 1), slots = splits > 1 ? blocks : 0;
    u32 block = lanes_running_sum(blocks), slot = lanes_running_sum(slots);
    if (lane_index() == kWarpSize - 1) memory.blocks[warp_index()] = block, memory.slots[warp_index()] = slot;
    __syncthreads();

    u32 all_blocks = 0;
    block -= blocks, slot -= slots;
#pragma unroll
    for (u32 warp = 0; warp < kWarps; ++warp) {
      all_blocks += memory.blocks[warp];
      if (warp < warp_index()) block += memory.blocks[warp], slot += memory.slots[warp];
    }
    // Only bad query bounds overflow the grid. A unit run in part would leave its scratch memory dirty.
    if (own_block - block < blocks && all_blocks <= grid_blocks)
      describe(request, own_block - block, splits, slot);
    __syncthreads();
  }

  // Asks L2 for the block's first keys and values.
  DEVICE void prefetch() const {
    const u32 shift = p.division.bundle_shift,
              rows = min(work.key_end - work.key_begin, p.division.early_keys) << shift;
#pragma unroll 1
    for (u32 row = threadIdx.x; row < rows; row += kThreads) {
      const u32 token = work.request.start + work.key_begin + (row >> shift),
                head = work.kv_head + bundle_member(p, row);
      const PageEntry page = fetch_page(p, work.request_index, token);
      if (!is_good_page(p.cache, page)) continue;
#pragma unroll
      for (u32 side = 0; side < 2; ++side) {
        prefetch_row(p.cache, side, locate_row(p.cache, side, page, place_in_page(p, token), head));
      }
    }
  }

 private:
  DEVICE u32 tile_rows() const { return kRows == kPlannedRows ? p.division.slot_rows : kRows; }

  DEVICE u32 bundles() const { return p.cache.kv_heads >> p.division.bundle_shift; }
  DEVICE u32 own_request() const { return p.division.first_request + threadIdx.x; }

  DEVICE u32 oldest_key(int position) const {
    const int floor = p.division.pass == Pass::kSuffix ? p.requests.shared_prefix : 0;
    return max(max(position, 0) + 1 - static_cast<int>(p.scoring.window), floor);
  }

  DEVICE u32 keys_of(const Request& request) const {
    return request.length - min(oldest_key(request.position_of(0)), request.length);
  }

  DEVICE u32 units_of(const Request& request) const {
    return divide_up(request.q_tokens * p.group, tile_rows()) * bundles();
  }

  DEVICE float weight_of(const Request& request) const {
    return __fmul_rn(keys_of(request), units_of(request));
  }

  DEVICE u32 splits_of(const Request& request, float batch_weight) const {
    const Division& division = p.division;
    if (division.forced_splits) return division.forced_splits;
    const u32 keys = keys_of(request);
    if (keys <= 2 * division.least_split_keys) return 1;
    // The half block keeps an exact share from rounding down, and is too little to overspend the spare
    // blocks.
    const float per_key =
        (division.spare_blocks + 0.5f) *
        reciprocal_fast(fmaxf(division.batch_invariant ? weight_of(request) : batch_weight, 1));
    const float useful = fminf(fmaf(keys, reciprocal_fast(division.least_split_keys), 0.5f),
                               sqrt_fast(keys * division.merge_ratio));
    return static_cast<u32>(fmaxf(fminf(fmaf(keys, per_key, 1), useful), 1));
  }

  // Neighbouring blocks take the heads of the same tokens, which are neighbours in memory. Later rows see
  // more keys, so they go first.
  DEVICE void describe(const Request& request, u32 block, u32 splits, u32 first_slot) {
    const u32 all_rows = request.q_tokens * p.group, row_tiles = divide_up(all_rows, tile_rows());
    const u32 rest = divide(block, p.by_bundles), bundle = block - rest * bundles();
    const u32 split = row_tiles == 1 ? rest : rest / row_tiles,
              row_tile = row_tiles - 1 - (rest - split * row_tiles);
    const u32 first_row = row_tile * tile_rows(), rows = min(tile_rows(), all_rows - first_row);

    const bool prefix = p.division.pass == Pass::kPrefix;
    const int first = request.position_of(prefix ? request.q_tokens - 1 : divide(first_row, p.by_group));
    const int last = prefix ? first : request.position_of(divide(first_row + rows - 1, p.by_group));
    const u32 end = max(last + 1, 0), begin = min(oldest_key(first), end);
    const u32 share = divide_up(divide_up(end - begin, kTile), splits) * kTile;
    const u32 key_begin = min(begin + split * share, end), key_end = min(key_begin + share, end);
    work = {request,
            own_request(),
            bundle << p.division.bundle_shift,
            first_row,
            rows,
            key_begin,
            key_end,
            oldest_key(last),
            min(static_cast<u32>(max(first + 1, 0)), key_end),
            split,
            splits,
            first_slot + (row_tile * bundles() + bundle) * splits};
  }
};
