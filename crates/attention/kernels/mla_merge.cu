// Merges the states that a latent-attention launch left for its split units. They come to megabytes, so the
// work is spread over the GPU: the launch has SLICES blocks for each of the first kernel's.
//
// It plans as that kernel did, with the same ROWS and no fewer THREADS, and while that kernel runs: the
// lengths were settled before this one could start.
#include "finish.cuh"

constexpr u32 kValueDim = 512, kRowQuads = kValueDim / 4;

// Merges the states of the lanes that are multiples of `distance` apart.
DEVICE void merge_lanes(State& state, u32 distance) {
#pragma unroll 1
  for (; distance < kWarpSize; distance *= 2) {
    const auto other = [&](float x) { return __shfl_xor_sync(kAllLanes, x, distance); };
    const float4 sum{other(state.sum.x), other(state.sum.y), other(state.sum.z), other(state.sum.w)};
    state.absorb<1>({{sum, other(state.peak), other(state.weight)}});
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    KERNEL_NAME(KERNEL_PARAMS(AttentionParams) p) {
  __shared__ ScheduleMemory<THREADS> memory;
  __shared__ Work work;
  let_next_start();
  Scheduler<THREADS, ROWS, 1, SLICES>{p, memory, work}.repeat();
  if (work.splits <= 1) {
    // What follows in the stream waits for this launch alone, so one block must outlast the first kernel.
    if (blockIdx.x == 0) await_previous();
    return;
  }

  // Several lanes share four columns when one could not load all of their states at once.
  const u32 splits = work.splits,
            lanes = min(1u << (32 - __clz(divide_up(splits, BATCH) - 1)), kWarpSize / 2);
  const u32 warp_quads = kWarpSize / lanes, part = lane_index() / warp_quads;
  const u32 block_quads = THREADS / kWarpSize * warp_quads, step = splits * SLICES * block_quads;
  const u32 stride = lanes * p.division.slot_rows * state_row_bytes(p),
            count = divide_up(splits - part, lanes);
  u32 quad = (work.split * SLICES + blockIdx.x % SLICES) * block_quads + warp_index() * warp_quads +
             lane_index() % warp_quads;
  await_previous();
#pragma unroll 1
  for (; quad < work.rows * kRowQuads; quad += step) {
    const u32 row = quad / kRowQuads, column = quad % kRowQuads * 4;
    State state = State::empty();
    absorb_stored<BATCH>(state, partial_row(p, work.slot + part, row), stride, count, kValueDim, column);
    merge_lanes(state, warp_quads);
    if (part == 0) finish_row(p, describe_row(p, work, row, 1), column, state);
  }
}
