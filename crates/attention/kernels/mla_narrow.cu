// Latent attention for 16 query rows a block, which is bound by memory.
//
// No warp can hold a whole row's sums, so each takes some columns of both products. The partial scores meet
// in shared memory, and every warp then does the same softmax.
#include "mla.cuh"

// A warp scores 16 keys over one part of the columns.
constexpr u32 kParts = 4, kPartSteps = kKeySteps / kParts;
constexpr u32 kWarpColumns = kValueDim / kWarps;
static_assert(ROWS == 16 && THREADS == TileLoader::kThreads && kWarps == kParts * TILE / 16);

using Softmax = WarpSoftmax<kFormat, kWarpColumns, TILE>;

struct Shared {
  union {
    ScheduleMemory<THREADS> schedule;
    Tile ring[STAGES];
    StateRow states[ROWS];
  };
  float4 partial_scores[kParts][TILE / 8][kWarpSize];
  TileLoader::Pages pages;
  Work work;
  Rendezvous rendezvous;
  QueryRow rows[ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Queries) <= sizeof(Tile));

DEVICE void multiply_keys(const u32 (&queries)[kPartSteps][4], u32 tile, Shared& shared) {
  const u32 lane = lane_index(), part = warp_index() % kParts, block = warp_index() / kParts;
  float scores[2][4] = {};
#pragma unroll
  for (u32 step = 0; step < kPartSteps; ++step) {
    u32 k[4];
    load_matrices(k, tile + Tile::offset(16 * block + lane / 16 * 8 + lane % 8,
                                         2 * (step * kParts + part) + lane / 8 % 2));
    mma_16x8x16<kBf16>(scores[0], queries[step], k[0], k[1]);
    mma_16x8x16<kBf16>(scores[1], queries[step], k[2], k[3]);
  }
#pragma unroll
  for (u32 group = 0; group < 2; ++group) {
    const float* own = scores[group];
    shared.partial_scores[part][2 * block + group][lane] = {own[0], own[1], own[2], own[3]};
  }
}

DEVICE void gather_scores(const AttentionParams& p, Softmax& softmax, const Shared& shared) {
  float products[TILE / 8][4];
#pragma unroll
  for (u32 group = 0; group < TILE / 8; ++group) {
    float* sum = products[group];
    sum[0] = sum[1] = sum[2] = sum[3] = -0.0f;
#pragma unroll
    for (u32 part = 0; part < kParts; ++part) {
      const float4 partial = shared.partial_scores[part][group][lane_index()];
      sum[0] += partial.x, sum[1] += partial.y, sum[2] += partial.z, sum[3] += partial.w;
    }
  }
  set_scores(p, softmax, products);
}

DEVICE void multiply_values(Softmax& softmax, u32 tile) {
  const u32 lane = lane_index(),
            own = tile + warp_index() * (2 * kWarpColumns / kLineBytes) * Tile::kPanelBytes;
#pragma unroll
  for (u32 block = 0; block < TILE / 16; ++block) {
#pragma unroll
    for (u32 piece = 0; piece < kWarpColumns / 8; piece += 2) {
      u32 v[4];
      load_matrices_transposed(v, own + Tile::offset(16 * block + lane % 16, piece + lane / 16));
      mma_16x8x16<kBf16>(softmax.sums[piece], softmax.weights[block], v[0], v[1]);
      mma_16x8x16<kBf16>(softmax.sums[piece + 1], softmax.weights[block], v[2], v[3]);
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
  Rendezvous::start(p, work);
  store_new_tokens<THREADS>(p, kFormat, work);

  // The queries pass through the stage that is filled last.
  Queries& staged = reinterpret_cast<Queries&>(shared.ring[STAGES - 1]);
  TileLoader loader(p, work, shared.ring, shared.pages, count_tiles(work));
  loader.prepare([&] { stage_queries(p, work, staged, shared.rows); });
#pragma unroll 1
  for (u32 stage = 0; stage < STAGES - 1; ++stage) loader.refill(stage);
  wait_for_copies<STAGES - 1>();
  __syncthreads();
  u32 queries[kPartSteps][4];
#pragma unroll
  for (u32 step = 0; step < kPartSteps; ++step) {
    load_query_fragment(queries[step], staged, 0, step * kParts + warp_index() % kParts);
  }

  const u32 started = Rendezvous::count_started(p, work);

  Softmax softmax;
  const u32 key_end = work.key_end;
#pragma unroll 1
  for (u32 key = work.key_begin, stage = 0; key < key_end;
       key += TILE, stage = stage + 1 < STAGES ? stage + 1 : 0) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    loader.refill(stage ? stage - 1 : STAGES - 1);
    const u32 tile = shared_address(&shared.ring[stage]);
    multiply_keys(queries, tile, shared);
    __syncthreads();
    gather_scores(p, softmax, shared);
    Weighing weighing(softmax);
#pragma unroll
    for (u32 step = 0; step < weighing.kSteps; ++step) weighing.step(step);
    weighing.finish(p, work, shared.rows, key);
    multiply_values(softmax, tile);
  }

  __syncthreads();
  shared.rendezvous.decide(work, started);
  unload_sums<Softmax>(softmax.sums, shared.states, work.rows, warp_index() * kWarpColumns);
  if (warp_index() == 0) unload_weights(softmax, shared.states);
  __syncthreads();
  finish_states(p, work, shared.rows, shared.states, shared.rendezvous);
}
