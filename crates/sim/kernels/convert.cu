// Conversions between integers, floats, halves and fp8.
#include "probe.cuh"

inline __device__ void run(Probe probe, ProbeParams) {
  const u32 a = probe.any_float(), b = probe.any_float(), c = probe.integer(), pair = probe.word();
  const u64 x = probe.wide_integer(), y = u64(probe.modest_float()) << 32 | pair;
  const u16 m = pair;
  UNARY("cvt.rni.s32.f32");
  UNARY("cvt.rzi.s32.f32");
  UNARY("cvt.rmi.s32.f32");
  UNARY("cvt.rpi.u32.f32");
  UNARY("cvt.rni.f32.f32");
  UNARY("cvt.rzi.f32.f32");
  UNARY("cvt.rmi.f32.f32");
  UNARY("cvt.sat.f32.f32");
  UNARY("cvt.rni.sat.s8.f32");
  UNARY("cvt.rni.u8.f32");
  RECORD64("cvt.rzi.s64.f32 %0, %1;", "r"(a));
  RECORD32("cvt.rn.f32.s32 %0, %1;", "r"(c));
  RECORD32("cvt.rn.f32.u32 %0, %1;", "r"(c));
  RECORD32("cvt.rz.f32.s32 %0, %1;", "r"(c));
  RECORD32("cvt.s32.s8 %0, %1;", "r"(c));
  RECORD32("cvt.u32.u8 %0, %1;", "r"(c));
  RECORD32("cvt.u32.s16 %0, %1;", "r"(c));
  RECORD32("cvt.sat.s8.s32 %0, %1;", "r"(c));
  RECORD32("cvt.sat.u16.s32 %0, %1;", "r"(c));
  RECORD64("cvt.s64.s32 %0, %1;", "r"(c));
  RECORD64("cvt.u64.u32 %0, %1;", "r"(c));
  RECORD64("cvt.rn.f64.s32 %0, %1;", "r"(c));
  RECORD32("cvt.u32.u64 %0, %1;", "l"(x));
  RECORD32("cvt.rn.f32.s64 %0, %1;", "l"(x));
  RECORD32("cvt.rp.f32.u64 %0, %1;", "l"(x));
  RECORD32("cvt.rn.f32.f64 %0, %1;", "l"(y));
  RECORD32("cvt.rni.s32.f64 %0, %1;", "l"(y));
  RECORD32("cvt.rn.f32.s16 %0, %1;", "h"(m));
  RECORD16("cvt.rn.f16.f32 %0, %1;", "r"(a));
  RECORD16("cvt.rn.f16.s32 %0, %1;", "r"(c));
  RECORD32("cvt.f32.f16 %0, %1;", "h"(m));
#if __CUDA_ARCH__ >= 800
  RECORD16("cvt.rn.bf16.f32 %0, %1;", "r"(a));
  BINARY("cvt.rn.f16x2.f32");
  BINARY("cvt.rn.bf16x2.f32");
#endif
// CUDA 11.8 has these only from SM 90.
#if __CUDA_ARCH__ >= 900
  RECORD16("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;", "r"(a), "r"(b));
  RECORD16("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;", "r"(a), "r"(b));
  RECORD16("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;", "r"(pair));
  RECORD32("cvt.rn.f16x2.e4m3x2 %0, %1;", "h"(m));
  RECORD32("cvt.rn.f16x2.e5m2x2 %0, %1;", "h"(m));
#endif
}
