// f16 and bf16 arithmetic, on any bits and on numbers of like size.
#include "probe.cuh"

inline __device__ void arithmetic(Probe& probe, u32 a, u32 b, u32 c) {
  const u16 m = a, n = b;
  BINARY("add.rn.f16x2");
  BINARY("sub.rn.f16x2");
  BINARY("mul.rn.f16x2");
  TERNARY("fma.rn.f16x2");
  RECORD16("add.rn.f16 %0, %1, %2;", "h"(m), "h"(n));
  COMPARE("lt.f16", "h"(m), "h"(n));
#if __CUDA_ARCH__ >= 800
  BINARY("min.f16x2");
  BINARY("max.bf16x2");
  TERNARY("fma.rn.bf16x2");
#endif
#if __CUDA_ARCH__ >= 900
  BINARY("add.rn.bf16x2");
  BINARY("sub.rn.bf16x2");
  BINARY("mul.rn.bf16x2");
#endif
}

inline __device__ void run(Probe probe, ProbeParams) {
  arithmetic(probe, probe.word(), probe.word(), probe.word());
  arithmetic(probe, probe.modest_f16x2(), probe.modest_f16x2(), probe.modest_f16x2());
  arithmetic(probe, probe.modest_bf16x2(), probe.modest_bf16x2(), probe.modest_bf16x2());
}
