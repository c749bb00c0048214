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
  Ring<kFormat, kRowBytes, TILE, STAGES> rings[kTeams];
  u8 queries[ROWS * DIM * 2];
};

struct Shared {
  union {
    ScheduleMemory<THREADS> schedule;
    LoopMemory loop;
    float states[kTeams][ROWS][DIM + 8];
  };
  Work work;
  QueryRow rows[ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// With a quantised cache, a query of either type is scaled by a power of two to suit f16.
DEVICE void stage_queries(const AttentionParams& p, Shared& shared) {
  constexpr u32 kRowLanes = DIM / kChunk;
  static_assert(ROWS * kRowLanes % kWarpSize == 0);
  const float key_scale = head_scale(p.cache, kFormat, kKeys, shared.work.kv_head, p.faults) * Cached::kUnit;
#pragma unroll 1
  for (u32 chunk = threadIdx.x; chunk < ROWS * kRowLanes; chunk += THREADS) {
    const u32 index = chunk / kRowLanes, column = chunk % kRowLanes * kChunk;
    QueryRow row = describe_row(p, shared.work, index, key_scale);
    Values x;
    load_query(p, row, column, x);
    if constexpr (Cached::kParts > 1) {
      float largest = 0x1p-100f;
#pragma unroll
      for (float value : x) largest = fmaxf(largest, fabsf(value));
      const u32 exponent = min(__float_as_uint(lanes_max<kRowLanes>(largest)) >> 23, 253u);
      row.factor *= __uint_as_float((exponent - 8) << 23);
#pragma unroll
      for (float& value : x) value *= __uint_as_float((262 - exponent) << 23), row.sum += value;
      row.sum = lanes_sum<kRowLanes>(row.sum);
    }
    // Elements kParts apart are neighbours once staged.
#pragma unroll
    for (u32 pair = 0; pair < kChunk / 2; ++pair) {
      const u32 i = pair / Cached::kParts * 2 * Cached::kParts + pair % Cached::kParts;
      const u32 staged = Cached::staged_column(column + i);
      u8* target = &shared.loop.queries[swizzled<2 * DIM>(index, staged / 8) + staged % 8 * 2];
      *reinterpret_cast<u32*>(target) = narrow_pair(Cached::kCompute, x[i], x[i + Cached::kParts]);
    }
    if (column == 0) shared.rows[index] = row;
  }
  __syncthreads();
}

DEVICE void multiply_keys(Softmax (&bands)[kBands], u32 queries, u32 keys) {
  const u32 lane = lane_index();
  keys += swizzled<kRowBytes>(lane / 16 * 8 + lane % 8, lane / 8 % 2);
  queries += swizzled<2 * DIM>(lane % 16, lane / 16);
#pragma unroll
  for (Softmax& band : bands) band.for_each_score([](float& score, u32, u32) { score = 0; });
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
          mma_16x8x16<Cached::kBf16>(bands[band].scores[group], q, Cached::part(units[0], part),
                                     Cached::part(units[1], part));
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
  Scheduler<THREADS, ROWS, TILE>{p, shared.schedule, shared.work}.run();
  if (work.rows == 0) return;
  if constexpr (kTeam == 1) store_new_tokens<THREADS>(p, kFormat, work);

  const u32 warp = uniform_warp_index(), team = warp / kTeam, first_row = warp % kTeam * 16 * kBands;
  auto& ring = shared.loop.rings[team];
  u32 key = work.key_begin + team * TILE;
  Stream stream(p, work, ring, key, warp % kTeam);
  const float value_scale = head_scale(p.cache, kFormat, kValues, work.kv_head, p.faults);
  stage_queries(p, shared);

  Softmax bands[kBands];
  const bool has_rows = kTeam == 1 || first_row < work.rows;
  const u32 queries = shared_address(shared.loop.queries) + first_row * 2 * DIM, key_end = work.key_end;
#pragma unroll 1
  for (u32 stage = 0; key < key_end; key += Stream::kStep, stage = (stage + 1) % STAGES) {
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

  __syncthreads();
#pragma unroll
  for (u32 band = 0; band < kBands; ++band) {
    bands[band].unload(&shared.states[team][first_row + 16 * band], work.rows - (first_row + 16 * band));
  }
  __syncthreads();
  finish_block<THREADS, DIM>(p, work, shared.rows, [&](u32 row, u32 column) {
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
