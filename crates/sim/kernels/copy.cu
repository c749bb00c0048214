// Asynchronous copies, and the groups and mbarriers that they complete on.
#include "probe.cuh"

inline __device__ void run(Probe probe, ProbeParams params) {
  __shared__ __align__(16) u32 tiles[4][THREADS * 4];
  __shared__ u64 barriers[2];
  const u32 place = probe.word() % THREADS * 4, size = probe.word() % 17,
            other = probe.word() % (THREADS * 4);
  const u32* source = params.input + place;
  const auto own = [&](u32 tile) { return shared_address(tiles[tile] + 4 * threadIdx.x); };
  const u32 barrier = shared_address(barriers);
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "n"(2 * THREADS) : "memory");
    asm volatile("mbarrier.init.shared.b64 [%0 + 8], 1;" ::"r"(barrier) : "memory");
#if __CUDA_ARCH__ == 900 && __CUDACC_VER_MAJOR__ >= 12
    asm volatile("fence.proxy.async;" ::: "memory");
#endif
  }

  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(own(0)), "l"(source), "r"(size)
               : "memory");
  asm volatile("cp.async.commit_group;" ::: "memory");
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(own(1)), "l"(source) : "memory");
  asm volatile("cp.async.ca.shared.global [%0 + 8], [%1], 4, %2;" ::"r"(own(1)), "l"(source), "r"(size & 4)
               : "memory");
  asm volatile("cp.async.commit_group; cp.async.wait_group 1;" ::: "memory");
  for (u32 i = 0; i < 4; ++i) probe.put(tiles[0][4 * threadIdx.x + i]);
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  probe.put(tiles[1][other / 4 * 4 + other % 3]);

  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(own(2)), "l"(source) : "memory");
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
  asm volatile(
      "{ .reg .b64 token; .reg .pred done; mbarrier.arrive.shared.b64 token, [%0];\n"
      "again: mbarrier.test_wait.shared.b64 done, [%0], token; @!done bra again; }" ::"r"(barrier)
      : "memory");
  probe.put(tiles[2][other]);

#if __CUDA_ARCH__ == 900 && __CUDACC_VER_MAJOR__ >= 12
  if (threadIdx.x == 0) {
    constexpr u32 BYTES = sizeof(tiles[3]);
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "n"(BYTES));
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0 + 8], %1;" ::"r"(barrier), "n"(BYTES)
                 : "memory");
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3 + 8];" ::"r"(
            own(3)),
        "l"(source), "n"(BYTES), "r"(barrier)
        : "memory");
  }
  asm volatile(
      "{ .reg .pred done;\nagain: mbarrier.try_wait.parity.shared.b64 done, [%0 + 8], 0; @!done bra again; "
      "}" ::"r"(barrier)
      : "memory");
  probe.put(tiles[3][other]);
#endif
}
