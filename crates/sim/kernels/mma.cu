// Warp-wide matrix products.
#include "probe.cuh"

#define MULTIPLY(shape, type, factors)                                                              \
  {                                                                                                 \
    u32 d[4], f[6];                                                                                 \
    for (u32 & sum : d) sum = probe.modest_float();                                                 \
    for (u32 & pair : f) pair = probe.modest_##type##x2();                                          \
    asm("mma.sync.aligned." shape ".row.col.f32." #type "." #type ".f32 {%0, %1, %2, %3}, " factors \
        ", {%0, %1, %2, %3};"                                                                       \
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                                            \
        : "r"(f[0]), "r"(f[1]), "r"(f[2]), "r"(f[3]), "r"(f[4]), "r"(f[5]));                        \
    for (u32 sum : d) probe.put(sum);                                                               \
  }

inline __device__ void run(Probe probe, ProbeParams) {
  MULTIPLY("m16n8k8", f16, "{%4, %5}, {%8}");
#if __CUDA_ARCH__ >= 800
  MULTIPLY("m16n8k16", f16, "{%4, %5, %6, %7}, {%8, %9}");
  MULTIPLY("m16n8k16", bf16, "{%4, %5, %6, %7}, {%8, %9}");
#endif
}
