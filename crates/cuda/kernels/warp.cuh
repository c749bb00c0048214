// Reductions over aligned groups of lanes. Every lane of the warp must call them.
#pragma once

#include "ptx.cuh"

DEVICE u32 lane_index() { return threadIdx.x % kWarpSize; }
DEVICE u32 warp_index() { return threadIdx.x / kWarpSize; }

// The shuffle shows the compiler that all lanes agree, so branches on the result need no divergence handling.
DEVICE u32 uniform_warp_index() { return __shfl_sync(kAllLanes, warp_index(), 0); }

template <u32 kLanes = kWarpSize>
DEVICE float lanes_max(float x) {
#pragma unroll
  for (u32 step = 1; step < kLanes; step *= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

template <u32 kLanes = kWarpSize>
DEVICE float lanes_sum(float x) {
#pragma unroll
  for (u32 step = 1; step < kLanes; step *= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

// The sum over this lane and those below it.
DEVICE u32 lanes_running_sum(u32 x) {
#pragma unroll
  for (u32 step = 1; step < kWarpSize; step *= 2) {
    const u32 below = __shfl_up_sync(kAllLanes, x, step);
    if (lane_index() >= step) x += below;
  }
  return x;
}
