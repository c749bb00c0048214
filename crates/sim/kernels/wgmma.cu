// Warpgroup matrix products, with each layout and swizzle of a descriptor. N is wider than a swizzled row.
#include "probe.cuh"

constexpr u32 WORDS = 6144, SUMS = 40;

#define EIGHT(i)                                                                              \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define MULTIPLY(types, factors, ...)                                                                   \
  asm volatile(                                                                                         \
      "wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n80k16.f32." types                     \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "    \
      "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, " \
      "%39}, " factors "; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"            \
      : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24), EIGHT(32)                                             \
      : __VA_ARGS__                                                                                     \
      : "memory");                                                                                      \
  for (float sum : d) probe.put(__float_as_uint(sum))

inline __device__ void run(Probe probe, ProbeParams) {
  __shared__ __align__(1024) u32 tile[WORDS];
#pragma unroll 1
  for (u32 i = threadIdx.x; i < WORDS; i += THREADS) tile[i] = probe.modest_bf16x2();
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  u32 pairs[4];
  for (u32& pair : pairs) pair = probe.modest_bf16x2();

#pragma unroll 1
  for (u64 swizzle = 0; swizzle < 4; ++swizzle) {
    const auto describe = [&](u32 start, u64 leading, u64 stride) {
      return (shared_address(tile) + start) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | swizzle << 62;
    };
    // The second 16 of K in a swizzled row start 32 bytes in.
    const u32 step = swizzle == 1 || swizzle == 2 ? 32 : 0;
    const u64 a = describe(1024, 2048, 1024), b = describe(4096, 2048, 1024);
    float d[SUMS] = {};
    MULTIPLY("bf16.bf16", "%40, %41, 0, 1, 1, 0, 0", "l"(a + (step >> 4)), "l"(b + (step >> 4)));
    MULTIPLY("bf16.bf16", "%40, %41, 1, -1, 1, 1, 1", "l"(a), "l"(b));
    MULTIPLY("f16.f16", "{%40, %41, %42, %43}, %44, 0, 1, 1, 1", "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]),
             "r"(pairs[3]), "l"(b));
  }
}
