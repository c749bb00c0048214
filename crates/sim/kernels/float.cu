// Exactly rounded f32 and f64 arithmetic, and comparisons.
#include "probe.cuh"

inline __device__ void run(Probe probe, ProbeParams) {
  const u32 a = probe.any_float(), b = probe.any_float(), c = probe.any_float();
  BINARY("add.rn.f32");
  BINARY("sub.rn.f32");
  BINARY("mul.rn.f32");
  BINARY("div.rn.f32");
  BINARY("min.f32");
  BINARY("max.f32");
  BINARY("add.rn.ftz.f32");
  BINARY("mul.rn.ftz.f32");
  BINARY("add.rn.sat.f32");
  BINARY("add.rz.f32");
  BINARY("add.rm.f32");
  BINARY("mul.rp.f32");
  BINARY("copysign.f32");
  TERNARY("fma.rn.f32");
  TERNARY("fma.rn.ftz.f32");
  TERNARY("fma.rm.f32");
  TERNARY("fma.rz.f32");
  UNARY("rcp.rn.f32");
  UNARY("sqrt.rn.f32");
  COMPARE("lt.f32", "r"(a), "r"(b));
  COMPARE("ge.f32", "r"(a), "r"(b));
  COMPARE("eq.f32", "r"(a), "r"(b));
  COMPARE("ne.f32", "r"(a), "r"(b));
  COMPARE("neu.f32", "r"(a), "r"(b));
  COMPARE("leu.f32", "r"(a), "r"(b));
  COMPARE("nan.f32", "r"(a), "r"(b));
  COMPARE("gt.ftz.f32", "r"(a), "r"(b));
  // What these do to a NaN is unspecified.
  const u32 number = probe.modest_float();
  RECORD32("abs.f32 %0, %1;", "r"(number));
  RECORD32("neg.f32 %0, %1;", "r"(number));
  const u64 x = u64(number) << 32 | a, y = u64(probe.modest_float()) << 32 | b;
  RECORD64("add.rn.f64 %0, %1, %2;", "l"(x), "l"(y));
  RECORD64("mul.rn.f64 %0, %1, %2;", "l"(x), "l"(y));
  RECORD64("fma.rn.f64 %0, %1, %2, %3;", "l"(x), "l"(y), "l"(x));
}
