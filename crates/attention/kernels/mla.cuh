// What the kernels for multi-head latent attention share. A token has one row of 576 elements, which is its
// key, and whose first 512 are its value, so one tile in shared memory serves both products.
#pragma once

#include "mla_finish.cuh"
#include "store.cuh"
#include "warp_softmax.cuh"

constexpr Format kFormat = static_cast<Format>(CACHE);
constexpr bool kBf16 = kFormat == Format::kBf16;
constexpr u32 kKeyDim = 576;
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

  // Looks up the first tiles' pages, and calls `meanwhile` while they are on their way.
  template <typename Meanwhile>
  DEVICE void prepare(Meanwhile meanwhile) {
    const u32 stage = own_piece(), wanted = token + stage * TILE;
    const PageEntry page =
        stage < STAGES && wanted < end ? fetch_page(p, work.request_index, wanted) : PageEntry{};
    meanwhile();
    if (stage < STAGES) pages[stage] = page;
    __syncwarp();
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

// Weighs a tile of plain scores against the peaks so far, which nearly always serve. If a weight is too
// large, as all are before there is a peak, it changes nothing but `weights` and returns false.
template <typename Softmax>
DEVICE bool weigh_at_same_peaks(const AttentionParams& p, Softmax& softmax) {
  // Times the boost, this still fits an f16.
  constexpr float kMost = 32;
  const float factor = p.scoring.scale * kLog2E;
  float sums[2] = {-0.0f, -0.0f};
#pragma unroll
  for (u32 group = 0; group < TILE / 8; ++group) {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      // The product is rounded as it was for the peak, so that equal scores get equal weights.
      const auto weight = [&](u32 i) {
        return exp2_fast(__fmul_rn(softmax.scores[group][2 * half + i], factor) - softmax.peak[half]);
      };
      const float low = weight(0), high = weight(1);
      sums[half] += low + high;
      softmax.weights[group / 2][group % 2 * 2 + half] =
          narrow_pair(kFormat, low * Softmax::kBoost, high * Softmax::kBoost);
    }
  }
  if (!__all_sync(kAllLanes, sums[0] <= kMost && sums[1] <= kMost)) return false;
  softmax.weight[0] += sums[0], softmax.weight[1] += sums[1];
  return true;
}

// Turns the products with the keys from `key` on into weights. Gives the factors by which the two halves'
// sums shrink.
template <typename Softmax>
DEVICE float2 weigh_tile(const AttentionParams& p, const Work& work, const QueryRow* rows, u32 key,
                         Softmax& softmax) {
  if (__builtin_expect(scores_are_plain(p, work, key, TILE) && weigh_at_same_peaks(p, softmax), 1))
    return {1, 1};
  const float2 before{softmax.peak[0], softmax.peak[1]};
  softmax.finish_scores(p, work, rows, nullptr, key);
  softmax.weigh(nullptr);
  return {exp2_fast(before.x - reference_of(softmax.peak[0])),
          exp2_fast(before.y - reference_of(softmax.peak[1]))};
}
