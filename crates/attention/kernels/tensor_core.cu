// Attention on tensor cores, for head sizes up to DIM and a cache in format CACHE.
//
// Warps form teams. A team has ROWS query rows and its own stream of TILE-key tiles:
// - Decoding has few rows and is bound by memory, so each warp is a team, with no block barrier in the loop.
// - Prompts and shared prefixes have many rows, so the whole block is one team and reads each tile once.
#include "finish.cuh"
#include "query_tile.cuh"
#include "store.cuh"
#include "tile_stream.cuh"
#include "warp_softmax.cuh"

constexpr Format kFormat = static_cast<Format>(CACHE);
constexpr u32 kWarps = THREADS / kWarpSize;
constexpr u32 kTeam = ROWS == 16 ? 1 : kWarps, kTeams = kWarps / kTeam;
// Groups of 16 rows in one warp, which share each fragment of keys and values that it loads.
constexpr u32 kBands = ROWS / 16 / kTeam;
constexpr u32 kRowBytes = DIM * bits_of(kFormat) / 8;

using Cached = Operands<kFormat>;
using Softmax = WarpSoftmax<kFormat, DIM, TILE>;
using Stream = TileStream<kFormat, kRowBytes, TILE, STAGES, kTeam, kTeams>;

struct LoopMemory {
  Ring<kFormat, kRowBytes, TILE, STAGES, kTeam> rings[kTeams];
  u8 queries[ROWS * DIM * 2];
};

struct Shared {
  union {
    LoopMemory loop;
    float states[kTeams][ROWS][DIM + 8];
  };
  ScheduleMemory<THREADS> schedule;
  Work work;
  QueryRow rows[ROWS];
  float value_scales[kFormat == Format::kFp8 ? ROWS : 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Where shared memory holds only one block, that block may as well have all of the registers.
constexpr bool kLittleSharedMemory = (__CUDA_ARCH__ > 800 && __CUDA_ARCH__ < 900) || __CUDA_ARCH__ >= 1200;
constexpr u32 kResident = kLittleSharedMemory && SHARED_BYTES > 49 * 1024 ? 1 : RESIDENT;

// Plans the block's work, stages its queries and starts its stream.
//
// A small call is a chain of trips to memory, so a guessed plan is acted on as soon as the previous kernel
// ends, and checked while its copies are in flight. A wrong guess reads only valid memory and stores no
// token.
DEVICE void begin(const AttentionParams& p, Shared& shared, Stream& stream, u32 team) {
  const Work& work = shared.work;
  Scheduler<THREADS, ROWS, TILE> scheduler{p, shared.schedule, shared.work};
  QueryChunk<kFormat, DIM> chunk(p);
  constexpr u32 kChunks = ROWS * DIM / kChunk;
  const bool copies_queries = kTeam > 1 && can_copy_queries(p);
  bool guess = scheduler.may_guess(), stores;
  if (!guess) await_previous();
  Stream::FirstPages pages;
#pragma unroll 1
  for (;; guess = false) {
    scheduler.plan(!guess);
    pages = stream.aim(work, work.key_begin + team * Stream::tile_tokens(p), !guess);
    chunk.aim(work, threadIdx.x);
    stores = kTeam == 1 && first_new_key(p, work) < work.key_end;
    if (guess) stream.prefetch(), await_previous();

    RequestBounds bounds_now{};
    Stream::FirstPages pages_now{};
    // Loads return in order, so these go before the copies.
    if (guess) bounds_now = scheduler.fetch(), pages_now = stream.fetch_first_pages();
    if constexpr (kTeam > 1) {
      if (copies_queries) copy_queries<DIM, ROWS / kTeam>(p, work, shared.loop.queries, shared.rows);
    }
    if (!copies_queries) chunk.load();
    if (stores) {
      start_storing_new_tokens<THREADS>(p, kFormat, work, guess);
    } else {
      stream.start(pages, !guess);
    }
#pragma unroll 1
    for (u32 next = 0; !copies_queries;) {
      chunk.stage(shared.loop.queries, shared.rows, ROWS);
      if ((next += THREADS) >= kChunks) break;
      chunk.aim(work, next + threadIdx.x), chunk.load();
    }
    const bool stale = guess && (scheduler.is_stale(bounds_now) || stream.are_stale(pages, pages_now));
    if (!__syncthreads_or(stale)) break;
    wait_for_copies<0>();
    __syncthreads();
  }
  if (stores) stream.start(pages, true);
  clear_split_state<THREADS>(p, work);
}

DEVICE void multiply_keys(Softmax (&bands)[kBands], u32 queries, u32 keys) {
  const u32 lane = lane_index();
  keys += swizzled<kRowBytes>(lane / 16 * 8 + lane % 8, lane / 8 % 2);
  queries += swizzled<2 * DIM>(lane % 16, lane / 16);
#pragma unroll
  for (Softmax& band : bands) {
#pragma unroll
    for (auto& group : band.scores) group[0] = group[1] = group[2] = group[3] = 0;
  }
#pragma unroll
  for (u32 piece = 0; piece < kRowBytes / 16; piece += 2) {
    u32 k[TILE / 16][4];
#pragma unroll
    for (u32 block = 0; block < TILE / 16; ++block) {
      load_matrices(k[block], moved<kRowBytes>(keys, 16 * block, piece));
    }
#pragma unroll
    for (u32 part = 0; part < Cached::kParts; ++part) {
#pragma unroll
      for (u32 band = 0; band < kBands; ++band) {
        u32 q[4];
        load_matrices(q, moved<2 * DIM>(queries, 16 * band, piece * Cached::kParts + 2 * part));
#pragma unroll
        for (u32 group = 0; group < TILE / 8; ++group) {
          const u32* units = &k[group / 2][group % 2 * 2];
          mma_16x8x16<Cached::kBf16>(bands[band].scores[group], q, Cached::key_part(units[0], part),
                                     Cached::key_part(units[1], part));
        }
      }
    }
  }
}

DEVICE void multiply_values(Softmax (&bands)[kBands], u32 values) {
  values += swizzled<kRowBytes>(lane_index() % 16, lane_index() / 16);
#pragma unroll
  for (u32 block = 0; block < TILE / 16; ++block) {
#pragma unroll
    for (u32 piece = 0; piece < kRowBytes / 16; piece += 2) {
      u32 v[4];
      load_matrices_transposed(v, moved<kRowBytes>(values, 16 * block, piece));
#pragma unroll
      for (u32 tile = 0; tile < 2 * Cached::kParts; ++tile) {
        const u32 *units = &v[tile / Cached::kParts * 2], part = tile % Cached::kParts;
        const u32 low = Cached::part(units[0], part), high = Cached::part(units[1], part);
#pragma unroll
        for (Softmax& band : bands) {
          mma_16x8x16<Cached::kBf16>(band.sums[piece * Cached::kParts + tile], band.weights[block], low,
                                     high);
        }
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, kResident)
    KERNEL_NAME(KERNEL_PARAMS(AttentionParams) p) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Work& work = shared.work;
  const u32 warp = uniform_warp_index(), team = warp / kTeam, first_row = warp % kTeam * 16 * kBands;
  auto& ring = shared.loop.rings[team];
  Stream stream(p, ring, warp % kTeam);
  begin(p, shared, stream, team);
  if (work.rows == 0) return;
  if (kFormat == Format::kFp8 && threadIdx.x < work.rows) {
    shared.value_scales[threadIdx.x] =
        head_scale(p.cache, kFormat, kValues, kv_head_of(p, shared.rows[threadIdx.x]), p.faults);
  }

  Softmax bands[kBands];
  if constexpr (kTeam == 1) bands[0].has_second_half = work.rows > 8;
  const bool has_rows = kTeam == 1 || first_row < work.rows;
  const u32 queries = shared_address(shared.loop.queries) + first_row * 2 * DIM,
            first_key = work.key_begin + team * Stream::tile_tokens(p), key_end = work.key_end;
#pragma unroll 1
  for (u32 key = first_key, stage = 0; key < key_end; key += stream.step(), stage = (stage + 1) % STAGES) {
    // The next kernel's prefetches should reach memory as this one's reads end, not compete with them.
    if (key + p.division.handover_keys >= key_end) let_next_start();
    stream.await_keys(stage, key == first_key);
    if (has_rows) {
      multiply_keys(bands, queries, shared_address(ring.rows[stage][kKeys]));
#pragma unroll
      for (u32 band = 0; band < kBands; ++band) {
        bands[band].finish_scores<kTeam == 1>(p, work, &shared.rows[first_row + 16 * band],
                                              ring.affines[stage][kKeys], key);
      }
    }
    stream.await_values(stage);
    if (!has_rows) continue;
#pragma unroll
    for (Softmax& band : bands) band.weigh(ring.affines[stage][kValues]);
    multiply_values(bands, shared_address(ring.rows[stage][kValues]));
  }

  let_next_start();
  __syncthreads();

#pragma unroll
  for (u32 band = 0; band < kBands; ++band) {
    bands[band].unload(&shared.states[team][first_row + 16 * band], work.rows - (first_row + 16 * band));
  }
  __syncthreads();
  if constexpr (kTeam > 1) {
    if (has_nothing_to_merge(p, work)) {
      const int count = min(static_cast<int>(work.rows - first_row), static_cast<int>(16 * kBands));
      return finish_warp<DIM>(p, work, &shared.rows[first_row], &shared.states[0][first_row], count,
                              1 / Softmax::kBoost);
    }
  }
  finish_block<THREADS, DIM>(p, work, shared.rows, [&](u32 row, u32 column) {
    State parts[kTeams], state = State::empty();
#pragma unroll
    for (u32 i = 0; i < kTeams; ++i) {
      const float* stored = shared.states[i][row];
      parts[i] = {*reinterpret_cast<const float4*>(stored + column), stored[DIM], stored[DIM + 1]};
    }
    state.absorb(parts);
    state.scale_sum((kFormat == Format::kFp8 ? shared.value_scales[row] : 1) *
                    (Cached::kUnit / Softmax::kBoost));
    return state;
  });
}
