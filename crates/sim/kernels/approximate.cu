// Approximate f32 functions.
#include "probe.cuh"

inline __device__ void run(Probe probe, ProbeParams) {
  const u32 a = probe.modest_float(), b = probe.modest_float(), size = a & 0x7fffffff;
  UNARY("ex2.approx.f32");
  UNARY("ex2.approx.ftz.f32");
  UNARY("rcp.approx.f32");
  UNARY("rcp.approx.ftz.f32");
  UNARY("sin.approx.f32");
  UNARY("cos.approx.f32");
  BINARY("div.approx.f32");
  BINARY("div.approx.ftz.f32");
  BINARY("div.full.f32");
  RECORD32("lg2.approx.f32 %0, %1;", "r"(size));
  RECORD32("lg2.approx.ftz.f32 %0, %1;", "r"(size));
  RECORD32("sqrt.approx.f32 %0, %1;", "r"(size));
  RECORD32("rsqrt.approx.f32 %0, %1;", "r"(size));
  const u32 zero_or_infinity = (b & 0x80000000) | (b & 1 ? 0x7f800000 : 0);
  RECORD32("ex2.approx.ftz.f32 %0, %1;", "r"(zero_or_infinity));
  RECORD32("lg2.approx.ftz.f32 %0, %1;", "r"(zero_or_infinity));
  RECORD32("rcp.approx.ftz.f32 %0, %1;", "r"(zero_or_infinity));
}
