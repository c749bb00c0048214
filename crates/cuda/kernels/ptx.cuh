// Inline PTX, each instruction behind a small named function. Addresses in global memory are u64, and those
// in shared memory u32.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__

// Lets a kernel index its parameters at run time without copying them.
#if __CUDA_ARCH__ >= 700
#define KERNEL_PARAMS(Type) const __grid_constant__ Type
#else
#define KERNEL_PARAMS(Type) const Type
#endif

constexpr u32 kWarpSize = 32;
constexpr u32 kAllLanes = 0xffffffffu;

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

template <typename T>
DEVICE T& global(u64 address) {
  return *reinterpret_cast<T*>(address);
}

// Arithmetic and conversions.

DEVICE float exp2_fast(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float log2_fast(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float reciprocal_fast(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float sqrt_fast(float x) {
  float y;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float from_f16(u32 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(static_cast<u16>(bits)));
  return x;
}

// The first value goes in the low half.
DEVICE u32 to_f16x2(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  u16 halves[2];
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[0]) : "f"(low));
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[1]) : "f"(high));
  return halves[0] | static_cast<u32>(halves[1]) << 16;
#endif
}

DEVICE u32 to_bf16x2(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto narrow = [](float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return narrow(low) | narrow(high) << 16;
#endif
}

DEVICE u32 subtract_f16x2(u32 a, u32 b) {
  u32 difference;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  return difference;
}

// (x & mask) ^ flip, which the compiler would make two instructions when both are constants.
DEVICE u32 mask_and_flip(u32 x, u32 mask, u32 flip) {
  u32 y;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(y) : "r"(x), "r"(mask), "r"(flip));
  return y;
}

// CUDA 11.8 has the instruction for SM 90 alone.
#define CONVERTS_FP8 (__CUDA_ARCH__ >= 900 || (__CUDA_ARCH__ == 890 && __CUDACC_VER_MAJOR__ >= 12))

#if CONVERTS_FP8
DEVICE u32 fp8x2_to_f16x2(u16 codes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}
#endif

// Accesses that bypass L1, for data that another block or the previous kernel may be writing.

#if __CUDA_ARCH__ >= 700
#define FRESH "relaxed.gpu.global"
#else
#define FRESH "volatile.global"
#endif

DEVICE u32 load_fresh_u32(u64 address) {
  u32 x;
  asm volatile("ld." FRESH ".u32 %0, [%1];" : "=r"(x) : "l"(address) : "memory");
  return x;
}

DEVICE u64 load_fresh_u64(u64 address) {
  u64 x;
  asm volatile("ld." FRESH ".u64 %0, [%1];" : "=l"(x) : "l"(address) : "memory");
  return x;
}

DEVICE float2 load_fresh_float2(u64 address) {
  float2 x;
  asm volatile("ld." FRESH ".v2.f32 {%0, %1}, [%2];" : "=f"(x.x), "=f"(x.y) : "l"(address) : "memory");
  return x;
}

DEVICE float4 load_fresh_float4(u64 address) {
  float4 x;
  asm volatile("ld." FRESH ".v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
               : "l"(address)
               : "memory");
  return x;
}

DEVICE void store_fresh_float4(u64 address, float4 x) {
  asm volatile("st." FRESH ".v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(x.x), "f"(x.y), "f"(x.z),
               "f"(x.w)
               : "memory");
}

#undef FRESH

DEVICE void prefetch_line(u64 address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Ordering between blocks and between kernels.

// Makes this thread's earlier writes, and those it has synchronised with, precede its later ones for the
// whole GPU.
DEVICE void release_writes() {
#if __CUDA_ARCH__ >= 700
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
#else
  __threadfence();
#endif
}

// Gives 0 to `parties` - 1 in turn, after which the counter is 0 again. It acquires what earlier takers
// released.
DEVICE u32 take_ticket(u64 counter, u32 parties) {
#if __CUDA_ARCH__ >= 700
  u32 ticket;
  asm volatile("atom.acquire.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(ticket)
               : "l"(counter), "r"(parties - 1)
               : "memory");
#else
  const u32 ticket = atomicInc(&global<u32>(counter), parties - 1);
  __threadfence();
#endif
  return ticket;
}

// Keeps the compiler from putting off the computation of `x` until its use.
DEVICE void compute_now(u64& x) { asm volatile("" : "+l"(x)); }

// Whether a kernel can start before the one ahead of it in the stream has ended.
constexpr bool kStartsEarly = __CUDA_ARCH__ >= 900;

// Waits for the kernel ahead to end.
DEVICE void await_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The kernel behind may start once a thread of every block has said so, or ended.
DEVICE void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void take_turn() { await_previous(), let_next_start(); }

#if __CUDA_ARCH__ >= 800

DEVICE void add_one(u64 counter) {
  asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// A thread that sees what `add_in_order` made of a counter, by either call, sees all that was written before
// it.

DEVICE u32 add_in_order(u64 counter, u32 amount) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(amount)
               : "memory");
  return before;
}

DEVICE u32 load_in_order(u64 counter) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Asynchronous copies to shared memory. One that is not `wanted` reads nothing and writes zeros.

DEVICE void copy_16_async(u32 target, u64 source, bool wanted) {
  // A cache is read once, so it should not push queries, tables or prefetches out of L2.
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(target), "l"(source),
               "r"(wanted ? 16 : 0), "l"(policy)
               : "memory");
}

// For 4 or 8 bytes.
template <u32 kBytes>
DEVICE void copy_async(u32 target, u64 source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(target), "l"(source), "n"(kBytes)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until no more than the newest `kPending` groups of this thread's copies are unfinished.
template <int kPending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Tensor cores. In a fragment, lane 4g + t holds rows g and g + 8, columns 2t and 2t + 1.

// Four 8 x 8 matrices of 16-bit elements; lanes 8i to 8i + 7 give the addresses of matrix i's rows.
DEVICE void load_matrices(u32 (&matrix)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrix[0]), "=r"(matrix[1]), "=r"(matrix[2]), "=r"(matrix[3])
               : "r"(row)
               : "memory");
}

DEVICE void load_matrices_transposed(u32 (&matrix)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrix[0]), "=r"(matrix[1]), "=r"(matrix[2]), "=r"(matrix[3])
               : "r"(row)
               : "memory");
}

// c (16 x 8, f32) += a (16 x 16) . b (16 x 8), in bf16 or f16.
template <bool kBf16>
DEVICE void mma_16x8x16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kBf16) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
#undef MMA
}

#endif
