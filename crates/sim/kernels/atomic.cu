// Atomics and block barriers. Every result is the same in any order of threads.
#include "probe.cuh"

inline __device__ void run(Probe probe, ProbeParams) {
  __shared__ u32 cells[8];
  __shared__ u32 mailbox[THREADS];
  const u32 a = probe.integer(), b = probe.integer(), c = probe.integer();
  if (threadIdx.x < 8) cells[threadIdx.x] = a;
  probe.put(__syncthreads_count(a & 1));
  atomicAdd(cells, a);
  atomicMin(reinterpret_cast<int*>(cells + 1), int(a));
  atomicMax(cells + 2, a);
  atomicXor(cells + 3, a);
  atomicOr(cells + 4, a & b & c & 0x11111111);
  atomicInc(cells + 5, 100);
  atomicDec(cells + 6, 100);
  probe.put(__syncthreads_or(a == 5));
  probe.put(cells[threadIdx.x % 8]);
  probe.put(__syncthreads_and(a != 5));

  u32* own = probe.output;
  probe.put(a);
  probe.put(atomicCAS(own, b & 1 ? a : b, c));
  probe.put(atomicAnd(own, b));
  probe.put(atomicExch(own, probe.any_float()));
  atomicAdd(reinterpret_cast<float*>(own), __uint_as_float(probe.any_float()));
  __threadfence();

  // The first half of the block hands values to the second over a named barrier.
  if (threadIdx.x < THREADS / 2) {
    mailbox[threadIdx.x] = b;
    asm volatile("bar.arrive 1, %0;" ::"n"(THREADS) : "memory");
  } else {
    asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
    probe.put(mailbox[THREADS - 1 - threadIdx.x]);
  }
}
