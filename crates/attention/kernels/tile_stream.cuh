// Streams tiles of keys and values from the cache into a ring in shared memory, several tiles ahead of their
// use.
#pragma once

#include "operands.cuh"
#include "schedule.cuh"

// Stands in for a token that must not be read, so that copies need no test for one.
__device__ uint4 zero_row[32];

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
  static_assert(kWarpTokens <= kWarpSize && kWarpTokens % kRowsAtOnce == 0 && kRowBytes <= sizeof(zero_row));
  static_assert(kTeam == 1 || kTeams == 1, "a team meets at a warp's barrier or the block's");

  const AttentionParams& p;
  Ring<kFormat, kRowBytes, kTile, kStages>& ring;
  const u32 request, head, end, first_row;
  // The first token of the tile to copy next.
  u32 token;
  // Each lane looks up one token of a tile, and the warp shares the addresses.
  PageEntry page;
  CacheRow rows[2] = {};

 public:
  static constexpr u32 kStep = kTeams * kTile;

  // `member` is the warp's place in its team.
  DEVICE TileStream(const AttentionParams& p, const Work& work, decltype(ring) ring, u32 first_key,
                    u32 member)
      : p(p),
        ring(ring),
        request(work.request_index),
        head(work.kv_head),
        end(work.request.start + work.key_end),
        first_row(member * kWarpTokens),
        token(work.request.start + first_key) {
    PageEntry pages[kStages + 1];
#pragma unroll
    for (u32 stage = 0; stage <= kStages; ++stage) pages[stage] = fetch(stage);
#pragma unroll
    for (u32 stage = 0; stage < kStages; ++stage) {
      if (token < end) locate(pages[stage]);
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
      if (token < end) locate(page), page = fetch(1);
      copy(stage, kKeys);
    });
  }

 private:
  DEVICE u32 own_row() const { return first_row + lane_index() % kWarpTokens; }

  DEVICE PageEntry fetch(u32 tiles_ahead) const {
    const u32 own = token + tiles_ahead * kStep + own_row();
    return own < end ? fetch_page(p, request, own) : PageEntry{};
  }

  DEVICE void locate(PageEntry entry) {
    const u32 own = token + own_row();
    locate_token(p, entry, own, head, own < end, __cvta_generic_to_global(zero_row), rows);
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
    if (token < end) {
      const u32 lane_row = lane_index() / kRowLanes, lane_piece = lane_index() % kRowLanes;
      const u32 target =
          shared_address(ring.rows[stage][side]) + swizzled<kRowBytes>(first_row + lane_row, lane_piece);
      const u32 pieces = p.cache.sides[side].dim * bits_of(kFormat) / 128;
#pragma unroll
      for (u32 row = 0; row < kWarpTokens; row += kRowsAtOnce) {
        const u64 source = __shfl_sync(kAllLanes, rows[side].data, row + lane_row) + 16 * lane_piece;
#pragma unroll
        for (u32 piece = 0; piece < kPieces; piece += kRowLanes) {
          copy_16_async(moved<kRowBytes>(target, row, piece), source + 16 * piece,
                        lane_piece + piece < pieces);
        }
      }
      if (is_integer(kFormat) && lane_index() < kWarpTokens) {
        copy_8_async(shared_address(&ring.affines[stage][side][own_row()]), rows[side].affine);
      }
    }
    commit_copies();
    if (side == kValues) token += kStep;
  }
};
