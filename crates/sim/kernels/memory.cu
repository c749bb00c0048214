// Loads and stores of every width and space, tables, calls and indexed branches.
#include "probe.cuh"

__constant__ u32 PRIMES[8] = {2, 3, 5, 7, 11, 13, 17, 19};

__noinline__ __device__ u32 scramble(u32 value, u32 kind) {
  switch (kind >> 8 & 7) {
    case 0:
      return value + kind;
    case 1:
      return value * kind;
    case 2:
      return __brev(value);
    case 3:
      return __popc(value);
    case 4:
      return value / 7;
    case 5:
      return value ^ kind;
    default:
      return value;
  }
}

inline __device__ void run(Probe probe, ProbeParams params) {
  __shared__ __align__(16) u32 tile[THREADS * 4];
  const u32 a = probe.word(), b = probe.word(), place = a % (THREADS * 16);
  const char* bytes = reinterpret_cast<const char*>(params.input);
  RECORD32("ld.global.s8 %0, [%1];", "l"(bytes + place));
  RECORD32("ld.global.nc.u8 %0, [%1 + 3];", "l"(bytes + place));
  RECORD32("ld.global.cg.s16 %0, [%1];", "l"(bytes + (place & ~1)));
  RECORD64("ld.volatile.global.s32 %0, [%1];", "l"(bytes + (place & ~3)));
  RECORD64("{ .reg .b64 t; ld.v2.u64 {t, %0}, [%1]; }", "l"(bytes + (place & ~15)));
  RECORD16("{ .reg .b16 t<3>; ld.global.v4.u8 {t0, t1, %0, t2}, [%1]; }", "l"(bytes + (place & ~3)));

  const u32 own = shared_address(tile + 4 * threadIdx.x);
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %2, %1};" ::"r"(own), "r"(a), "r"(b) : "memory");
  asm volatile("st.shared.u8 [%0 + 5], %1;" ::"r"(own), "r"(a) : "memory");
  asm volatile("st.shared.v2.u16 [%0 + 8], {%1, %2};" ::"r"(own), "h"(u16(a)), "h"(u16(b)) : "memory");
  __syncthreads();
  RECORD64("ld.shared.u64 %0, [%1];", "r"(shared_address(tile) + (place & ~7)));

  u32 local[8];
  for (u32 i = 0; i < 8; ++i) local[i] = a * i + b;
  local[b & 7] = PRIMES[a & 7];
  const u32* anywhere = b & 8 ? local : b & 16 ? tile : params.input;
  probe.put(scramble(anywhere[a >> 8 & 7], b));
}
