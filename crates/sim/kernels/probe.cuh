// A probe runs one family of instructions on random input, so that a GPU and the simulator can be compared.
#pragma once
#include "interface.h"

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// A thread's n-th input and n-th result are both word n * THREADS * BLOCKS + thread.
struct Probe {
  static constexpr u32 STRIDE = THREADS * BLOCKS;
  const u32* input;
  u32* output;

  __device__ u32 word() { return *((input += STRIDE) - STRIDE); }
  __device__ void put(u32 value) { *((output += STRIDE) - STRIDE) = value; }

  // Split by `mov`: given a 32-bit store of a register that holds an f64, ptxas converts the number.
  __device__ void put_wide(u64 value) {
    u32 low, high;
    asm("mov.b64 {%0, %1}, %2;" : "=r"(low), "=r"(high) : "l"(value));
    put(low);
    put(high);
  }

  // Of any magnitude and either sign, so zero and -1 are common.
  __device__ u32 integer() {
    const u32 shift = word();
    return u32(int(word()) >> (shift & 32 ? 0 : shift & 31));
  }

  __device__ u64 wide_integer() {
    const u32 shift = word();
    const u64 low = word();
    return u64((long long)(low | u64(word()) << 32) >> (shift & 64 ? 0 : shift & 63));
  }

  // The bits of an f32: any at all, a zero or an infinity, a subnormal, a tie for a narrower type, or near
  // one.
  __device__ u32 any_float() {
    const u32 kind = word() & 7, bits = word();
    const u32 ordinary = (bits & 0x87ffffff) + 0x3c000000;
    if (kind < 2) return bits;
    if (kind == 2) return (bits & 0x80000000) | (bits & 1 ? 0x7f800000 : 0);
    if (kind == 3) return bits & 0x80ffffff;
    return kind == 4 ? ordinary & (0xfffff000 << (bits & 7)) : ordinary;
  }

  // The bits of an f32 whose magnitude lies in [1/32, 8).
  __device__ u32 modest_float() { return (word() & 0x83ffffff) + 0x3d000000; }

  // Pairs whose magnitudes lie in [1/8, 2).
  __device__ u32 modest_f16x2() { return (word() & 0x8fff8fff) | 0x30003000; }
  __device__ u32 modest_bf16x2() { return (word() & 0x81ff81ff) | 0x3e003e00; }
};

inline __device__ u32 shared_address(const void* pointer) {
  u32 address;
  asm("{ .reg .u64 t; cvta.to.shared.u64 t, %1; cvt.u32.u64 %0, t; }" : "=r"(address) : "l"(pointer));
  return address;
}

// Each runs some PTX whose result is %0, and records that result.
#define RECORD(type, constraint, put, text, ...)                      \
  {                                                                   \
    type result;                                                      \
    asm volatile(text : constraint(result) : __VA_ARGS__ : "memory"); \
    probe.put(result);                                                \
  }
#define RECORD16(text, ...) RECORD(u16, "=h", put, text, __VA_ARGS__)
#define RECORD32(text, ...) RECORD(u32, "=r", put, text, __VA_ARGS__)
#define RECORD64(text, ...) RECORD(u64, "=l", put_wide, text, __VA_ARGS__)

// The same for one instruction on the 32-bit variables a, b and c.
#define UNARY(instruction) RECORD32(instruction " %0, %1;", "r"(a))
#define BINARY(instruction) RECORD32(instruction " %0, %1, %2;", "r"(a), "r"(b))
#define TERNARY(instruction) RECORD32(instruction " %0, %1, %2, %3;", "r"(a), "r"(b), "r"(c))
#define COMPARE(comparison, ...) \
  RECORD32("{ .reg .pred p; setp." comparison " p, %1, %2; selp.u32 %0, 1, 2, p; }", __VA_ARGS__)

inline __device__ void run(Probe probe, ProbeParams params);

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(ProbeParams params) {
  const u32 thread = blockIdx.x * THREADS + threadIdx.x;
  run(Probe{params.input + thread, params.output + thread}, params);
}
