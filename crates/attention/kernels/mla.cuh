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

// Copies tiles from the cache, each as one group of copies, with eight of the block's first threads to a
// token. Tokens past the end are zeros, so that no garbage meets a zero weight. Those eight threads each find
// their token of one of the next eight tiles.
class TileLoader {
  static constexpr u32 kRound = kLinePieces;
  static_assert(STAGES <= kRound, "a round's pages must have arrived by the end of the round before");

 public:
  static constexpr u32 kThreads = TILE * kLinePieces;
  using Pages = PageEntry[kThreads];

  DEVICE TileLoader(const AttentionParams& p, const Work& work, const Tile* ring, Pages& pages, u32 tiles)
      : p(p),
        work(work),
        pages(pages),
        tiles(tiles),
        target(shared_address(ring) + Tile::offset(own_row(), own_piece())) {}

  // Looks up the first round's pages, and calls `meanwhile` while they are on their way.
  template <typename Meanwhile>
  DEVICE void prepare(Meanwhile meanwhile) {
    const u32 key = own_key();
    const PageEntry page =
        key < work.key_end ? fetch_page(p, work.request_index, work.request.start + key) : PageEntry{};
    meanwhile();
    pages[threadIdx.x] = page;
  }

  DEVICE void refill(u32 stage) {
    if (tile < tiles) {
      if (__builtin_expect(tile % kRound == 0, 0)) locate_round();
      const u64 row = __shfl_sync(kAllLanes, located, tile % kRound, kRound);
#pragma unroll
      for (u32 panel = 0; panel < kPanels; ++panel) {
        copy_16_async(target + stage * sizeof(Tile) + panel * Tile::kPanelBytes,
                      row + own_piece() * 16 + panel * kLineBytes, row != 0);
      }
    }
    commit_copies();
    ++tile;
  }

 private:
  static DEVICE u32 own_row() { return threadIdx.x / kLinePieces; }
  static DEVICE u32 own_piece() { return threadIdx.x % kLinePieces; }
  DEVICE u32 own_key() const { return work.key_begin + (tile + own_piece()) * TILE + own_row(); }

  // Also starts to fetch the next round's page.
  DEVICE void locate_round() {
    const u32 key = own_key(), later = key + kRound * TILE;
    CacheRow rows[2];
    locate_token(p, pages[threadIdx.x], work.request.start + key, work.kv_head, key < work.key_end, 0, rows);
    located = rows[kKeys].data;
    if (later < work.key_end)
      copy_page_async(p, work.request_index, work.request.start + later, pages[threadIdx.x]);
  }

  const AttentionParams& p;
  const Work& work;
  Pages& pages;
  const u32 tiles, target;
  u32 tile = 0;
  u64 located = 0;
};

// The shuffle shows the compiler that a loop over them is the same for the whole warp.
DEVICE u32 count_tiles(const Work& work) {
  return __shfl_sync(kAllLanes, divide_up(work.key_end - work.key_begin, TILE), 0);
}

// Called by the loader's threads. Starts to stage the block's queries, as one group of copies, and describes
// their rows. Only the panels that are rotated, or not aligned, go through registers.
DEVICE void stage_queries(const AttentionParams& p, const Work& work, Queries& queries, QueryRow* rows) {
#pragma unroll 1
  for (u32 index = threadIdx.x / kLinePieces; index < ROWS; index += TILE) {
    QueryRow row = describe_row(p, work, index, 1);
    row.factor = 1;  // `set_scores` applies it
    const u64 source = row_of(p.q, row.request, row.token, row.head);
    const u32 piece = threadIdx.x % kLinePieces;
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

template <typename Softmax>
DEVICE void set_scores(const AttentionParams& p, Softmax& softmax, const float (&products)[TILE / 8][4]) {
#pragma unroll
  for (u32 i = 0; i < TILE / 2; ++i)
    softmax.scores[i / 4][i % 4] = __fmul_rn(products[i / 4][i % 4], p.scoring.scale * kLog2E);
}

// Turns a tile's scores into weights, in steps that can go between other work. It bets that they are plain
// and that the peaks so far will serve, as they nearly always do.
template <typename Softmax>
class Weighing {
  Softmax& softmax;
  float sums[2] = {-0.0f, -0.0f};

 public:
  static constexpr u32 kSteps = TILE / 4;

  explicit DEVICE Weighing(Softmax& softmax) : softmax(softmax) {}

  DEVICE void step(u32 index) {
    const u32 group = index / 2, half = index % 2;
    float* scores = &softmax.scores[group][2 * half];
    const float low = exp2_fast(scores[0] - softmax.peak[half]),
                high = exp2_fast(scores[1] - softmax.peak[half]);
    sums[half] += low + high;
    softmax.weights[group / 2][index % 4] =
        narrow_pair(kFormat, low * Softmax::kBoost, high * Softmax::kBoost);
  }

  // The tile starts at `key`. Gives the factors by which the sums of each half shrink.
  DEVICE float2 finish(const AttentionParams& p, const Work& work, const QueryRow* rows, u32 key) {
    // Times the boost, this fits an f16. Before there is a peak, every weight is over it.
    constexpr float kMost = 32;
    const bool won = scores_are_plain(p, work, key, TILE) & (sums[0] <= kMost) & (sums[1] <= kMost);
    if (__builtin_expect(__all_sync(kAllLanes, won), 1)) {
      softmax.weight[0] += sums[0], softmax.weight[1] += sums[1];
      return {1, 1};
    }
    const float2 before{softmax.peak[0], softmax.peak[1]};
    softmax.finish_scores(p, work, rows, nullptr, key);
    softmax.weigh(nullptr);
    return {exp2_fast(before.x - reference_of(softmax.peak[0])),
            exp2_fast(before.y - reference_of(softmax.peak[1]))};
  }
};
