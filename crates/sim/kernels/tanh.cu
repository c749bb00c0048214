// tanh, whose stated error is larger than the other approximations'.
#include "probe.cuh"

inline __device__ void run(Probe probe, ProbeParams) {
  const u32 a = probe.modest_float();
  UNARY("tanh.approx.f32");
}
