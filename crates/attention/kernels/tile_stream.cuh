// Streams tiles of keys and values from the cache into a ring in shared memory, several tiles ahead of their
// use.
#pragma once

#include "operands.cuh"
#include "schedule.cuh"

// Stands in for a token that must not be read, so that copies need no test for one.
__device__ uint4 zero_row[32];

template <Format kFormat, u32 kRowBytes, u32 kTile, u32 kStages, u32 kTeam>
struct alignas(128) Ring {
  u8 rows[kStages][2][kTile * kRowBytes];
  Affine affines[kStages][2][is_integer(kFormat) ? kTile : 1];
  // Each lane's page for the tile that will next fill a stage.
  PageEntry pages[kStages][kTeam][kWarpSize];
};

// A team of kTeam warps shares the ring and takes every kTeams-th tile. Tokens past the end, and columns past
// the head size, are zeros, so that no garbage meets a zero weight.
template <Format kFormat, u32 kRowBytes, u32 kTile, u32 kStages, u32 kTeam, u32 kTeams>
class TileStream {
  static constexpr u32 kWarpTokens = kTile / kTeam;
  static constexpr u32 kPieces = kRowBytes / 16;
  // Eight lanes copy a whole 128-byte line.
  static constexpr u32 kRowLanes = kPieces < 8 ? kPieces : 8;
  static constexpr u32 kRowsAtOnce = kWarpSize / kRowLanes;
  static_assert(kWarpTokens <= kWarpSize && kWarpTokens % kRowsAtOnce == 0 && kRowBytes <= sizeof(zero_row));
  static_assert(kTeam == 1 || kTeams == 1, "a team meets at a warp's barrier or the block's");

  const AttentionParams& p;
  Ring<kFormat, kRowBytes, kTile, kStages, kTeam>& ring;
  // The warp's place in its team.
  const u32 member;
  u32 request, head, end;
  // The first token of the tile to copy next.
  u32 token;
  // Each lane looks up one token of a tile, and the warp shares the addresses.
  CacheRow rows[2] = {};

 public:
  // Tokens in a tile, and from one of the team's tiles to its next.
  static DEVICE u32 tile_tokens(const AttentionParams& p) {
    return kTile >> (kTeam == 1 ? p.division.bundle_shift : 0);
  }
  DEVICE u32 step() const { return kTeams * tile_tokens(p); }

  struct FirstPages {
    PageEntry of_stage[kStages];
  };

  DEVICE TileStream(const AttentionParams& p, decltype(ring) ring, u32 member)
      : p(p), ring(ring), member(member) {}

  // Looks up the first tiles' pages. It writes nothing, and reads nothing but the page table.
  DEVICE FirstPages aim(const Work& work, u32 first_key, bool report) {
    request = work.request_index, head = work.kv_head + bundle_member(p, own_row());
    token = work.request.start + first_key, end = work.request.start + work.key_end;
    const FirstPages pages = fetch_first_pages();
    locate(pages.of_stage[0], report);
    compute_now(rows[kKeys].data), compute_now(rows[kValues].data);
    return pages;
  }

  DEVICE FirstPages fetch_first_pages() const {
    FirstPages pages{};
#pragma unroll
    for (u32 stage = 0; stage < kStages; ++stage) {
      if (own_token(stage) < end) pages.of_stage[stage] = fetch_page(p, request, own_token(stage));
    }
    return pages;
  }

  // Asks L2 for the first tile.
  DEVICE void prefetch() const {
    if (token >= end) return;
#pragma unroll
    for (u32 side = 0; side < 2; ++side) {
#pragma unroll
      for (u32 line = 0; line < kRowBytes; line += 128 * kWarpSize / kWarpTokens) {
        const u32 offset = line + lane_index() / kWarpTokens * 128;
        if (offset < p.cache.sides[side].dim * bits_of(kFormat) / 8) prefetch_line(rows[side].data + offset);
      }
    }
  }

  // Whether page numbers that were a guess are not those in the table `now`, or have a fault to report.
  DEVICE bool are_stale(const FirstPages& guess, const FirstPages& now) const {
    bool stale = false;
#pragma unroll
    for (u32 stage = 0; stage < kStages; ++stage) {
      stale |=
          guess.of_stage[stage].keys != now.of_stage[stage].keys || now.of_stage[stage].keys >= p.cache.pages;
    }
    return stale;
  }

  // Fills the ring.
  DEVICE void start(const FirstPages& pages, bool report) {
#pragma unroll
    for (u32 stage = 0; stage < kStages; ++stage) {
      own_page(stage) = pages.of_stage[stage];
      if (stage > 0) locate(pages.of_stage[stage], report);
      copy_keys(stage);
      copy_values(stage);
    }
  }

  // Waits for a stage's keys, and refills the values that were used last, if any were.
  DEVICE void await_keys(u32 stage, bool first) {
    await([&] {
      if (!first) copy_values((stage + kStages - 1) % kStages);
    });
  }

  // Waits for a stage's values, and refills its keys.
  DEVICE void await_values(u32 stage) {
    await([&] { locate(own_page(stage), true), copy_keys(stage); });
  }

 private:
  DEVICE u32 own_row() const { return member * kWarpTokens + lane_index() % kWarpTokens; }
  DEVICE u32 own_token(u32 tiles_ahead) const {
    return token + tiles_ahead * step() + (own_row() >> p.division.bundle_shift);
  }
  DEVICE PageEntry& own_page(u32 stage) const { return ring.pages[stage][member][lane_index()]; }

  DEVICE void locate(PageEntry page, bool report) {
    if (token >= end) return;
    locate_token(p, page, own_token(0), head, own_token(0) < end, __cvta_generic_to_global(zero_row), rows,
                 report);
  }

  DEVICE void copy_keys(u32 stage) {
    if (token < end) {
      copy_rows(stage, kKeys);
      if (own_token(kStages) < end) copy_page_async(p, request, own_token(kStages), own_page(stage));
    }
    commit_copies();
  }

  DEVICE void copy_values(u32 stage) {
    if (token < end) copy_rows(stage, kValues);
    commit_copies();
    token += step();
  }

  // A lone warp refills before it waits, to keep more bytes in flight. A team makes one barrier serve both.
  template <typename Refill>
  DEVICE void await(Refill refill) {
    if constexpr (kTeam == 1) {
      __syncwarp();
      refill();
      wait_for_copies<2 * kStages - 1>();
      __syncwarp();
    } else {
      wait_for_copies<2 * kStages - 2>();
      __syncthreads();
      refill();
    }
  }

  DEVICE void copy_rows(u32 stage, u32 side) {
    const u32 lane_row = lane_index() / kRowLanes, lane_piece = lane_index() % kRowLanes;
    const u32 target = shared_address(ring.rows[stage][side]) +
                       swizzled<kRowBytes>(member * kWarpTokens + lane_row, lane_piece);
    const u32 pieces = p.cache.sides[side].dim * bits_of(kFormat) / 128;
#pragma unroll
    for (u32 row = 0; row < kWarpTokens; row += kRowsAtOnce) {
      const u64 source = __shfl_sync(kAllLanes, rows[side].data, row + lane_row) + 16 * lane_piece;
#pragma unroll
      for (u32 piece = 0; piece < kPieces; piece += kRowLanes) {
        copy_16_async(moved<kRowBytes>(target, row, piece), source + 16 * piece, lane_piece + piece < pieces);
      }
    }
    if (is_integer(kFormat) && lane_index() < kWarpTokens) {
      copy_async<8>(shared_address(&ring.affines[stage][side][own_row()]), rows[side].affine);
    }
  }
};
