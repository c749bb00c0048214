// What the kernels for multi-head latent attention share. A token has one row of 576 elements, which is its
// key, and whose first 512 are its value, so one tile in shared memory serves both products.
#pragma once

#include "finish.cuh"
#include "store.cuh"
#include "warp_softmax.cuh"

constexpr Format kFormat = static_cast<Format>(CACHE);
constexpr bool kBf16 = kFormat == Format::kBf16;
constexpr u32 kKeyDim = 576, kValueDim = 512;
// A product's step takes 16 columns.
constexpr u32 kKeySteps = kKeyDim / 16;
constexpr u32 kLineBytes = 128, kLinePieces = kLineBytes / 16, kPanels = 2 * kKeyDim / kLineBytes;

// Rows of 576 elements, cut into panels of 64 columns: the layout that both ldmatrix and wgmma read at full
// speed.
template <u32 kRows>
struct Panels {
  static constexpr u32 kPanelBytes = kRows * kLineBytes;
  u8 bytes[kPanels * kPanelBytes];

  static DEVICE u32 offset(u32 row, u32 piece) {
    return piece / kLinePieces * kPanelBytes + swizzled<kLineBytes>(row, piece % kLinePieces);
  }
};

using Tile = Panels<TILE>;
using Queries = Panels<ROWS>;
// As `WarpSoftmax::unload` writes them. The padding spreads a fragment's rows over the banks.
using StateRow = float[kValueDim + 8];

// Copies tiles from the cache, with eight of the block's first threads to a token. Tokens past the end are
// zeros, so that no garbage meets a zero weight. Each tile is one group of copies, which also brings the
// pages of its stage's next tile.
class TileLoader {
 public:
  static constexpr u32 kThreads = TILE * kLinePieces;
  using Pages = PageEntry[TILE][STAGES];
  static_assert(STAGES <= kLinePieces);

  DEVICE TileLoader(const AttentionParams& p, const Work& work, const Tile* ring, Pages& pages)
      : p(p),
        work(work),
        pages(pages[own_row()]),
        end(work.request.start + work.key_end),
        target(shared_address(ring) + Tile::offset(own_row(), own_piece())),
        token(work.request.start + work.key_begin + own_row()) {}

  // Starts the first tiles, and calls `meanwhile` while their pages are looked up.
  template <u32 kTiles, typename Meanwhile>
  DEVICE void start(Meanwhile meanwhile) {
    const u32 stage = own_piece(), wanted = token + stage * TILE;
    const PageEntry page =
        stage < STAGES && wanted < end ? fetch_page(p, work.request_index, wanted) : PageEntry{};
    meanwhile();
    if (stage < STAGES) pages[stage] = page;
    __syncwarp();
#pragma unroll 1
    for (u32 i = 0; i < kTiles; ++i) refill(i);
  }

  DEVICE void refill(u32 stage) {
    if (token - own_row() < end) {
      CacheRow rows[2];
      locate_token(p, pages[stage], token, work.kv_head, token < end, 0, rows);
      const u64 row = rows[kKeys].data;
#pragma unroll
      for (u32 panel = 0; panel < kPanels; ++panel) {
        copy_16_async(target + stage * sizeof(Tile) + panel * Tile::kPanelBytes,
                      row + own_piece() * 16 + panel * kLineBytes, row != 0);
      }
      __syncwarp();
      const u32 later = token + STAGES * TILE;
      if (own_piece() == 0 && later < end) copy_page_async(p, work.request_index, later, pages[stage]);
    }
    commit_copies();
    token += TILE;
  }

 private:
  static DEVICE u32 own_row() { return threadIdx.x / kLinePieces; }
  static DEVICE u32 own_piece() { return threadIdx.x % kLinePieces; }

  const AttentionParams& p;
  const Work& work;
  PageEntry* pages;
  const u32 end, target;
  u32 token;
};

// Starts to stage the block's queries, as one group of copies, and describes their rows. Only the panels that
// are rotated, or not aligned, go through registers.
template <u32 kThreads>
DEVICE void stage_queries(const AttentionParams& p, const Work& work, Queries& queries, QueryRow* rows,
                          u32 thread) {
#pragma unroll 1
  for (u32 index = thread / kLinePieces; index < ROWS; index += kThreads / kLinePieces) {
    const QueryRow row = describe_row(p, work, index, 1);
    const u64 source = row_of(p.q, row.request, row.token, row.head);
    const u32 piece = thread % kLinePieces;
    u8* target = &queries.bytes[Queries::offset(index, piece)];
    const u32 copied = source % 16 ? 0 : p.rotation.pairs ? 2 * p.rotation.offset / kLineBytes : kPanels;
#pragma unroll
    for (u32 panel = 0; panel < kPanels; ++panel) {
      if (panel >= copied) break;
      copy_16_async(shared_address(target) + panel * Queries::kPanelBytes,
                    source + 16 * piece + panel * kLineBytes, row.position >= 0);
    }
#pragma unroll 1
    for (u32 panel = copied; panel < kPanels; ++panel) {
      Values x;
      load_query(p, row, (panel * kLinePieces + piece) * kChunk, x);
      const Chunk chunk = encode(kFormat, x, {});
      *reinterpret_cast<uint4*>(target + panel * Queries::kPanelBytes) = {chunk.word[0], chunk.word[1],
                                                                          chunk.word[2], chunk.word[3]};
    }
    if (piece == 0) rows[index] = row;
  }
  commit_copies();
}

// The left operand of one step, for the 16 rows from `first_row` on.
DEVICE void load_query_fragment(u32 (&fragment)[4], const Queries& queries, u32 first_row, u32 step) {
  load_matrices(fragment, shared_address(&queries) +
                              Queries::offset(first_row + lane_index() % 16, 2 * step + lane_index() / 16));
}

// Writes a warp's sums for the columns from `first_column` on, in the first `count` of its 16 rows.
template <u32 kTiles>
DEVICE void unload_sums(const float (&sums)[kTiles][4], StateRow* states, int count, u32 first_column) {
#pragma unroll
  for (u32 half = 0; half < 2; ++half) {
    const int row = lane_index() / 4 + 8 * half;
    if (row >= count) continue;
    float2* pairs = reinterpret_cast<float2*>(states[row] + first_column) + lane_index() % 4;
#pragma unroll
    for (u32 tile = 0; tile < kTiles; ++tile)
      pairs[4 * tile] = {sums[tile][2 * half], sums[tile][2 * half + 1]};
  }
}

// Writes the peaks and weights of a warp's 16 rows.
template <typename Softmax>
DEVICE void unload_weights(const Softmax& softmax, StateRow* states) {
#pragma unroll
  for (u32 half = 0; half < 2; ++half) {
    const float2 tail{softmax.peak[half], lanes_sum<4>(softmax.weight[half])};
    if (lane_index() % 4 == 0)
      *reinterpret_cast<float2*>(states[Softmax::row_of_half(half)] + kValueDim) = tail;
  }
}

// Gives each row a warp. A split unit's states are too large for one block to merge, so they are left in
// scratch memory for the kernel in mla_merge.cu.
template <typename Softmax>
DEVICE void finish_rows(const AttentionParams& p, const Work& work, const QueryRow* rows,
                        const StateRow* states) {
  constexpr u32 kAtOnce = 4 * kWarpSize;
  const bool prefix = p.division.pass == Pass::kPrefix;
#pragma unroll 1
  for (u32 index = warp_index(); index < work.rows; index += THREADS / kWarpSize) {
    const QueryRow row = rows[index];
    const float* stored = states[index];
    const auto state_at = [&](u32 column) {
      State state{*reinterpret_cast<const float4*>(stored + column), stored[kValueDim],
                  stored[kValueDim + 1]};
      state.scale_sum(1 / Softmax::kBoost);
      return state;
    };
    const u32 own = 4 * lane_index();
    if (!prefix && work.splits == 1) {
#pragma unroll
      for (u32 first = 0; first < kValueDim; first += kAtOnce)
        finish_row(p, row, first + own, state_at(first + own));
    } else if (!prefix || row.position >= 0) {
      const u64 target =
          prefix ? prefix_row(p, row, work.split) : partial_row(p, work.slot + work.split, index);
#pragma unroll
      for (u32 first = 0; first < kValueDim; first += kAtOnce)
        state_at(first + own).store(target, kValueDim, first + own);
    }
  }
}
