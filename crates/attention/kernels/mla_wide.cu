// Latent attention for up to 64 query rows a block, on sm_90a.
//
// One warpgroup scores: it keeps most of the queries in registers, which leaves shared memory for a deep ring
// of tiles. Two more load the tiles, and each sums half of the value columns. They multiply one tile's values
// while the scorer does the next tile's softmax:
//
//   scorer   | softmax 0, keys 1 | softmax 1, keys 2 | softmax 2, keys 3 |
//   summers                 | values 0, refill  | values 1, refill  |
#include "hopper.cuh"
#include "mla.cuh"

constexpr u32 kSummers = 2, kSummerColumns = kValueDim / kSummers;
constexpr u32 kPanelSteps = kKeySteps / kPanels, kHeldSteps = HELD_PANELS * kPanelSteps;
// The held panels are staged over the end of the ring, so only these stages can be filled at once.
constexpr u32 kQueriesOffset = STAGES * sizeof(Tile) - HELD_PANELS * Queries::kPanelBytes;
constexpr u32 kEarlyStages = kQueriesOffset / sizeof(Tile);
static_assert(ROWS == 64 && TILE == 32 && THREADS == (1 + kSummers) * kWarpgroupSize);
static_assert(TileLoader::kThreads == kSummers * kWarpgroupSize && kEarlyStages < STAGES - 1);

// The scorer has no sums, and 8 columns are the fewest that this can be given.
using Softmax = WarpSoftmax<kFormat, 8, TILE>;

// What each thread of the scorer gives the same thread of both summers.
struct Handover {
  uint4 weights[TILE / 16][kWarpgroupSize];
  float2 shrink[kWarpgroupSize];
};

struct Staged {
  u8 before[kQueriesOffset];
  Queries queries;
};

struct Shared {
  union {
    ScheduleMemory<THREADS> schedule;
    Tile ring[STAGES];
    Staged staged;
    StateRow states[ROWS];
  };
  Handover handovers[2];
  TileLoader::Pages pages;
  CopyBarrier arrivals[STAGES], query_arrival;
  Work work;
  Rendezvous rendezvous;
  QueryRow rows[ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// All three warpgroups meet once a tile, when the scorer has issued MEETING_STEP of its products. Then the
// last tile's weights are handed over, and the stage before the last is free. Any sooner, and the summers'
// products would hold up the scorer's, then leave the tensor cores idle during its softmax.
DEVICE void meet() { meet_at_barrier<1, THREADS>(); }

DEVICE u32 next_stage(u32 stage) { return stage + 1 < STAGES ? stage + 1 : 0; }
DEVICE u32 first_own_row() { return warp_index() % 4 * 16; }

template <u32 kRows>
DEVICE SharedOperand step_of(SharedOperand panels, u32 step) {
  return panels.plus(Panels<kRows>::offset(0, 2 * step));
}

DEVICE void give_handover(Handover& handover, float2 shrink, const u32 (&weights)[TILE / 16][4]) {
  const u32 thread = threadIdx.x % kWarpgroupSize;
  handover.shrink[thread] = shrink;
#pragma unroll
  for (u32 block = 0; block < TILE / 16; ++block) {
    handover.weights[block][thread] = {weights[block][0], weights[block][1], weights[block][2],
                                       weights[block][3]};
  }
}

DEVICE void run_scorer(const AttentionParams& p, Shared& shared, u32 tiles) {
  const Work work = shared.work;
  meet();
  shared.query_arrival.await(0);
  u32 held[kHeldSteps][4];
#pragma unroll
  for (u32 step = 0; step < kHeldSteps; ++step)
    load_query_fragment(held[step], shared.staged.queries, first_own_row(), step);
  meet();

  Softmax softmax{};
  float products[TILE / 8][4] = {};
  if (tiles == 0) meet();
    // A turn multiplies one tile and weighs the one before. The last multiplies its tile again, to no
    // purpose.
#pragma unroll 1
  for (u32 turn = 0, stage = 0, parity = 0; turn < tiles + (tiles > 0); ++turn) {
    const auto queries = SharedOperand::at(shared_address(&shared.staged.queries), Queries::kPanelBytes);
    const auto keys = SharedOperand::at(shared_address(&shared.ring[stage]), Tile::kPanelBytes);
    shared.arrivals[stage].await(parity);
    show_shared_to_products();
    Weighing weighing(softmax);
    begin_products(products);
    // The queries in shared memory go first: they take all of its bandwidth, which the summers need after the
    // meeting.
#pragma unroll
    for (u32 issued = 0; issued < kKeySteps; ++issued) {
      const u32 step = kKeySteps - 1 - issued;
      if (step < kHeldSteps) {
        product_64x32_transposed<kBf16>(products, held[step], step_of<TILE>(keys, step));
      } else if (issued > 0) {
        product_64x32_transposed<kBf16, true>(products, step_of<ROWS>(queries, step),
                                              step_of<TILE>(keys, step));
      } else {
        product_64x32_transposed<kBf16, false>(products, step_of<ROWS>(queries, step),
                                               step_of<TILE>(keys, step));
      }
      if (issued % 2 == 0 && issued / 2 < weighing.kSteps) weighing.step(issued / 2);
      if (issued == MEETING_STEP) {
        commit_products();
        if (turn > 0) {
          const float2 shrink =
              weighing.finish(p, work, &shared.rows[first_own_row()], work.key_begin + (turn - 1) * TILE);
          give_handover(shared.handovers[(turn - 1) % 2], shrink, softmax.weights);
        }
        meet();
        resume_products();
      }
    }
    commit_products();
    if (turn + 1 < tiles) stage = next_stage(stage), parity ^= stage == 0;
    await_products(products);
    set_scores(p, softmax, products);
  }
  meet();
  unload_weights(softmax, &shared.states[first_own_row()]);
}

using Sums = float[kSummerColumns / 8][4];

DEVICE void take_handover(const Handover& handover, Sums& sums, u32 (&weights)[TILE / 16][4]) {
  const u32 thread = threadIdx.x % kWarpgroupSize;
  const float2 shrink = handover.shrink[thread];
#pragma unroll
  for (u32 block = 0; block < TILE / 16; ++block) {
    const uint4 packed = handover.weights[block][thread];
    weights[block][0] = packed.x, weights[block][1] = packed.y, weights[block][2] = packed.z,
    weights[block][3] = packed.w;
  }
  if (__any_sync(kAllLanes, shrink.x != 1 || shrink.y != 1)) {
#pragma unroll
    for (auto& sum : sums) sum[0] *= shrink.x, sum[1] *= shrink.x, sum[2] *= shrink.y, sum[3] *= shrink.y;
  }
}

DEVICE void run_summer(const AttentionParams& p, Shared& shared, u32 tiles, u32 summer) {
  const Work& work = shared.work;
  TileLoader loader(p, work, shared.ring, shared.pages, tiles);
  const auto refill = [&](u32 stage) { loader.refill(stage), shared.arrivals[stage].arrive_after_copies(); };
  loader.prepare([&] { stage_queries(p, work, shared.staged.queries, shared.rows); });
  shared.query_arrival.arrive_after_copies();
  meet();
#pragma unroll 1
  for (u32 stage = 0; stage < STAGES - 1; ++stage) {
    if (stage == kEarlyStages) meet();
    refill(stage);
  }
  meet();

  const u32 started = Rendezvous::count_started(p, work);
  const u32 first_column = summer * kSummerColumns;
  const auto ring =
      step_of<TILE>(SharedOperand::at(shared_address(shared.ring), Tile::kPanelBytes), first_column / 16);
  Sums sums = {};
#pragma unroll 1
  for (u32 tile = 0, stage = 0; tile < tiles; ++tile, stage = next_stage(stage)) {
    wait_for_copies<STAGES - 2>();
    meet();
    u32 weights[TILE / 16][4];
    take_handover(shared.handovers[tile % 2], sums, weights);
    const SharedOperand values = ring.plus(stage * sizeof(Tile));
    begin_products(sums);
#pragma unroll
    for (u32 block = 0; block < TILE / 16; ++block) {
#pragma unroll
      for (u32 column = 0; column < kSummerColumns; column += 128) {
        product_64x128<kBf16>(sums + column / 8, weights[block],
                              values.plus(Tile::offset(16 * block, column / 8)));
      }
    }
    commit_products();
    refill(stage ? stage - 1 : STAGES - 1);
    await_products(sums);
  }
  meet();
  shared.rendezvous.decide(work, started);
  unload_sums<Softmax>(sums, &shared.states[first_own_row()], work.rows - first_own_row(), first_column);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    KERNEL_NAME(KERNEL_PARAMS(AttentionParams) p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Work& work = shared.work;
  if (threadIdx.x < STAGES) shared.arrivals[threadIdx.x].initialise(TileLoader::kThreads);
  if (threadIdx.x == STAGES) shared.query_arrival.initialise(TileLoader::kThreads);
  Scheduler<THREADS, kPlannedRows, TILE>{p, shared.schedule, shared.work}.run();
  if (work.rows == 0) return;
  Rendezvous::start(p, work);
  store_new_tokens<THREADS>(p, kFormat, work);

  // It lets the compiler prove that warps are whole again, which uniform registers need.
  __syncthreads();
  const u32 tiles = count_tiles(work), group = warpgroup_index();
  if (group == kSummers) {
    run_scorer(p, shared, tiles);
  } else {
    run_summer(p, shared, tiles, group);
  }
  __syncthreads();
  finish_states(p, work, shared.rows, shared.states, shared.rendezvous);
}
