// Reads memory and computes next to nothing: the limit that benchmarks are measured against.
#include "interface.h"

constexpr int kLoadsInFlight = 4;

__device__ __forceinline__ Vector load_once(const Vector* from) {
  Vector loaded;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(loaded.words[0]), "=r"(loaded.words[1]), "=r"(loaded.words[2]), "=r"(loaded.words[3])
               : "l"(from));
  return loaded;
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const Read read) {
  const unsigned thread = blockIdx.x * THREADS + threadIdx.x;
  const unsigned long long threads = gridDim.x * THREADS;
  unsigned checksum = 0;
  for (unsigned long long first = thread; first < read.vectors; first += kLoadsInFlight * threads) {
    Vector loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int turn = 0; turn < kLoadsInFlight; ++turn) {
      const unsigned long long index = first + turn * threads;
      if (index < read.vectors) loaded[turn] = load_once(read.data + index);
    }
#pragma unroll
    for (const Vector& vector : loaded) {
      checksum ^= vector.words[0] ^ vector.words[1] ^ vector.words[2] ^ vector.words[3];
    }
  }
  // The store depends on the data, so no compiler can skip the loads when checksums are not wanted.
  if (read.wants_checksums || checksum == ~0u) read.checksums[thread] = checksum;
}
