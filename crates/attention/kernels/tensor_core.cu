// Attention on tensor cores, for head sizes up to DIM and a cache in format CACHE.
//
// Warps form teams. A team has ROWS query rows and its own stream of TILE-key tiles:
// - Decoding has few rows and is bound by memory, so each warp is a team and the main loop has no block
// barrier.
// - Prompts and shared prefixes have many rows, so the whole block is one team and reads each tile once.
#include "finish.cuh"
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
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Eight columns of a query, from global to shared memory. Chunks count along the block's rows.
struct QueryChunk {
  static constexpr u32 kRowLanes = DIM / kChunk, kCount = ROWS * kRowLanes;
  static_assert(kCount % kWarpSize == 0);

  const u32 index, column;
  QueryRow row;
  const QueryColumns columns;

  static DEVICE Format format(const AttentionParams& p) {
    return Cached::kParts == 1 ? kFormat : p.format == Format::kF16 ? Format::kF16 : Format::kBf16;
  }

  DEVICE QueryChunk(const AttentionParams& p, const Work& work, u32 chunk)
      : index(chunk / kRowLanes),
        column(chunk % kRowLanes * kChunk),
        row(describe_row(p, work, index, Cached::kKeyUnit)),
        columns(p, format(p), row, column) {}

  DEVICE void stage(const AttentionParams& p, Shared& shared) {
    if (index >= ROWS) return;
    Values x;
    columns.finish(p, format(p), row, column, x);
    if constexpr (Cached::kParts > 1) fit_f16(x);
    if (row.position >= 0) row.factor *= head_scale(p.cache, kFormat, kKeys, shared.work.kv_head, p.faults);
    // Elements kParts apart are neighbours once staged.
#pragma unroll
    for (u32 pair = 0; pair < kChunk / 2; ++pair) {
      const u32 part = pair % Cached::kParts, i = pair / Cached::kParts * 2 * Cached::kParts + part;
      const u32 staged = Cached::staged_column(column + i);
      const float weight = Cached::query_weight(part);
      u8* target = &shared.loop.queries[swizzled<2 * DIM>(index, staged / 8) + staged % 8 * 2];
      *reinterpret_cast<u32*>(target) =
          narrow_pair(Cached::kCompute, x[i] * weight, x[i + Cached::kParts] * weight);
    }
    if (column == 0) shared.rows[index] = row;
  }

  // A quantised cache is multiplied in f16, so a query of either type is scaled by a power of two to suit.
  DEVICE void fit_f16(Values& x) {
    float largest = 0x1p-100f;
#pragma unroll
    for (float value : x) largest = fmaxf(largest, fabsf(value));
    const u32 exponent = min(__float_as_uint(lanes_max<kRowLanes>(largest)) >> 23, 253u);
    row.factor *= __uint_as_float((exponent - 8) << 23);
#pragma unroll
    for (float& value : x) value *= __uint_as_float((262 - exponent) << 23), row.sum += value;
    if constexpr (is_integer(kFormat)) row.sum = lanes_sum<kRowLanes>(row.sum) / Cached::kKeyUnit;
  }
};

// Plans the block's work, stages its queries and starts its stream.
//
// A small call is a chain of trips to memory, so a guessed plan is acted on as soon as the previous kernel
// ends, and checked while its copies are in flight. A wrong guess has then read valid memory and written
// none.
DEVICE void begin(const AttentionParams& p, Shared& shared, Stream& stream, u32 team) {
  const Work& work = shared.work;
  Scheduler<THREADS, ROWS, TILE> scheduler{p, shared.schedule, shared.work};
  bool guess = scheduler.may_guess(), stores;
  if (!guess) await_previous();
  Stream::FirstPages pages;
#pragma unroll 1
  for (;; guess = false) {
    scheduler.plan(!guess);
    stream.aim(work, work.key_begin + team * TILE);
    pages = stream.fetch_first_pages();
    stores = kTeam == 1 && first_new_key(p, work) < work.key_end;
    RequestBounds bounds_now{};
    Stream::FirstPages pages_now{};
    if (guess) {
      scheduler.prefetch();
      await_previous();
      bounds_now = scheduler.fetch(), pages_now = stream.fetch_first_pages();
    }
#pragma unroll 1
    for (u32 first = 0; first < QueryChunk::kCount; first += THREADS) {
      QueryChunk chunk(p, work, first + threadIdx.x);
      if (first == 0 && !stores) stream.start(pages, !guess);
      chunk.stage(p, shared);
    }
    if (!__syncthreads_or(guess && (scheduler.is_stale(bounds_now) || stream.are_stale(pages, pages_now))))
      break;
    wait_for_copies<0>();
    __syncthreads();
  }
  if (!stores) return;
  store_new_tokens<THREADS>(p, kFormat, work);
  stream.start(pages, true);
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

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    KERNEL_NAME(KERNEL_PARAMS(AttentionParams) p) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Work& work = shared.work;
  const u32 warp = uniform_warp_index(), team = warp / kTeam, first_row = warp % kTeam * 16 * kBands;
  auto& ring = shared.loop.rings[team];
  Stream stream(p, ring, warp % kTeam);
  begin(p, shared, stream, team);
  if (work.rows == 0) return;
  const float value_scale = head_scale(p.cache, kFormat, kValues, work.kv_head, p.faults);

  Softmax bands[kBands];
  if constexpr (kTeam == 1) bands[0].has_second_half = work.rows > 8;
  const bool has_rows = kTeam == 1 || first_row < work.rows;
  const u32 queries = shared_address(shared.loop.queries) + first_row * 2 * DIM, key_end = work.key_end;
#pragma unroll 1
  for (u32 key = work.key_begin + team * TILE, stage = 0; key < key_end;
       key += Stream::kStep, stage = (stage + 1) % STAGES) {
    // The next kernel's prefetches should reach memory as this one's reads end, not compete with them.
    if (key + p.division.handover_keys >= key_end) let_next_start();
    stream.await_keys(stage);
    if (has_rows) {
      multiply_keys(bands, queries, shared_address(ring.rows[stage][kKeys]));
#pragma unroll
      for (u32 band = 0; band < kBands; ++band) {
        bands[band].finish_scores(p, work, &shared.rows[first_row + 16 * band], ring.affines[stage][kKeys],
                                  key);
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
  const u32 ticket = take_split_ticket(p, work);
#pragma unroll
  for (u32 band = 0; band < kBands; ++band) {
    bands[band].unload(&shared.states[team][first_row + 16 * band], work.rows - (first_row + 16 * band));
  }
  __syncthreads();
  finish_block<THREADS, DIM>(p, work, shared.rows, ticket, [&](u32 row, u32 column) {
    State parts[kTeams], state = State::empty();
#pragma unroll
    for (u32 i = 0; i < kTeams; ++i) {
      const float* stored = shared.states[i][row];
      parts[i] = {*reinterpret_cast<const float4*>(stored + column), stored[DIM], stored[DIM + 1]};
    }
    state.absorb(parts);
    state.scale_sum(value_scale * (Cached::kUnit / Softmax::kBoost));
    return state;
  });
}
