// Streams tiles of keys and values from the cache into a ring in shared memory, several tiles ahead of their
// use.
#pragma once

#include "operands.cuh"
#include "schedule.cuh"

template <Format kFormat, u32 kRowBytes, u32 kTile, u32 kStages>
struct alignas(128) Ring {
  u8 rows[kStages][2][kTile * kRowBytes];
  Affine affines[kStages][2][is_integer(kFormat) ? kTile : 1];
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
  static_assert(kWarpTokens <= kWarpSize && kWarpTokens % kRowsAtOnce == 0);
  static_assert(kTeam == 1 || kTeams == 1, "a team meets at a warp's barrier or the block's");

  const AttentionParams& p;
  Ring<kFormat, kRowBytes, kTile, kStages>& ring;
  const u32 request, head, end;
  // Each lane looks up one token of a tile, and the warp shares the addresses.
  u32 token;
  PageEntry page;
  CacheRow rows[2];

 public:
  static constexpr u32 kStep = kTeams * kTile;

  DEVICE TileStream(const AttentionParams& p, const Work& work, decltype(ring) ring, u32 first_key)
      : p(p),
        ring(ring),
        request(work.request_index),
        head(work.kv_head),
        end(work.request.start + work.key_end) {
    token = work.request.start + first_key + own_row();
    PageEntry pages[kStages + 1];
#pragma unroll
    for (u32 stage = 0; stage <= kStages; ++stage) pages[stage] = fetch(token + stage * kStep);
#pragma unroll
    for (u32 stage = 0; stage < kStages; ++stage) {
      locate_token(p, pages[stage], token, head, token < end, rows);
      copy(stage, kKeys);
      if (stage + 1 < kStages) copy(stage, kValues);
    }
    page = pages[kStages];
  }

  // Waits for a stage's keys, and refills the values that were used last.
  DEVICE void await_keys(u32 stage) {
    await([&] { copy((stage + kStages - 1) % kStages, kValues); });
  }

  // Waits for a stage's values, and refills its keys.
  DEVICE void await_values(u32 stage) {
    await([&] {
      locate_token(p, page, token, head, token < end, rows);
      page = fetch(token + kStep);
      copy(stage, kKeys);
    });
  }

 private:
  static DEVICE u32 first_row() { return warp_index() % kTeam * kWarpTokens; }
  static DEVICE u32 own_row() { return first_row() + lane_index() % kWarpTokens; }

  DEVICE PageEntry fetch(u32 wanted) const {
    return wanted < end ? fetch_page(p, request, wanted) : PageEntry{};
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

  DEVICE void copy(u32 stage, u32 side) {
    if (token - own_row() < end) {
      const u32 tile = shared_address(ring.rows[stage][side]);
      const u32 pieces = p.cache.sides[side].dim * bits_of(kFormat) / 128;
#pragma unroll
      for (u32 first = 0; first < kWarpTokens; first += kRowsAtOnce) {
        const u32 row = first + lane_index() / kRowLanes;
        const u64 source = __shfl_sync(kAllLanes, rows[side].data, row);
#pragma unroll
        for (u32 line = 0; line < kPieces; line += kRowLanes) {
          const u32 piece = line + lane_index() % kRowLanes;
          copy_16_async(tile + swizzled<kRowBytes>(first_row() + row, piece), source + 16 * piece,
                        source != 0 && piece < pieces);
        }
      }
      if (is_integer(kFormat) && lane_index() < kWarpTokens) {
        copy_8_async(shared_address(&ring.affines[stage][side][own_row()]), rows[side].affine,
                     rows[side].data != 0);
      }
    }
    commit_copies();
    if (side == kValues) token += kStep;
  }
};
