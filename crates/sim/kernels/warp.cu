// Shuffles, votes and reductions, in whole and in diverged warps.
#include "probe.cuh"

inline __device__ void run(Probe probe, ProbeParams) {
  const u32 a = probe.integer(), b = probe.word() & 31, lane = threadIdx.x % 32;
  const u32 segments = (32 - (2 << threadIdx.x / 32 % 5)) << 8;
  RECORD32("shfl.sync.idx.b32 %0, %1, %2, %3, -1;", "r"(a), "r"(b), "r"(segments | 31));
  RECORD32("shfl.sync.bfly.b32 %0, %1, %2, %3, -1;", "r"(a), "r"(b), "r"(segments | 31));
  RECORD32("shfl.sync.down.b32 %0, %1, %2, %3, -1;", "r"(a), "r"(b), "r"(segments | 31));
  RECORD32("shfl.sync.up.b32 %0, %1, %2, %3, -1;", "r"(a), "r"(b), "r"(segments));
  RECORD32("{ .reg .pred p; shfl.sync.down.b32 %0|p, %1, %2, 31, -1; selp.u32 %0, 1, 2, p; }", "r"(a),
           "r"(b));
  probe.put(__ballot_sync(~0u, a & 1));
  probe.put(__any_sync(~0u, b == 0));
  probe.put(__all_sync(~0u, b != 0));
#if __CUDA_ARCH__ >= 700
  probe.put(__match_any_sync(~0u, b));
#endif
#if __CUDA_ARCH__ >= 800
  RECORD32("redux.sync.add.s32 %0, %1, -1;", "r"(a));
  RECORD32("redux.sync.min.s32 %0, %1, -1;", "r"(a));
  RECORD32("redux.sync.max.u32 %0, %1, -1;", "r"(a));
  RECORD32("redux.sync.xor.b32 %0, %1, -1;", "r"(a));
#endif
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 12
  RECORD32("{ .reg .pred p; elect.sync _|p, -1; vote.sync.ballot.b32 %0, p, -1; popc.b32 %0, %0; }", "r"(a));
#endif
  u32 value = a;
  if (lane < 16) {
    value = __shfl_xor_sync(0xffff, value, 5);
  } else {
    for (u32 round = 0; round < b; ++round) value = value * 33 + round;
    value += __ballot_sync(0xffff0000, value & 4);
  }
  probe.put(__shfl_xor_sync(~0u, value, 17));
}
