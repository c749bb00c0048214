// Inline PTX for sm_90a: products by a warpgroup, which is four warps whose first has an index that 4
// divides.
//
// Warp w of the group holds rows 16w to 16w + 15 of the result and of a left operand in registers, in the
// fragments of `mma_16x8x16`.
#pragma once

#include "ptx.cuh"

constexpr u32 kWarpgroupSize = 4 * kWarpSize;

// The shuffle shows the compiler that a whole warp takes one side of a branch on this.
DEVICE u32 warpgroup_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupSize, 0); }

// A barrier of `kThreads` threads, which may reach it at different places. The block's own is number 0.
template <u32 kNumber, u32 kThreads>
DEVICE void meet_at_barrier() {
  asm volatile("bar.sync %0, %1;" ::"n"(kNumber), "n"(kThreads) : "memory");
}

// A barrier in shared memory that completes a phase each time that its threads' copies have all landed.
class CopyBarrier {
  u64 state;

 public:
  DEVICE void initialise(u32 threads) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&state)), "r"(threads) : "memory");
  }

  // Arrives once the copies that this thread has started are done, without waiting for them.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&state)) : "memory");
  }

  // Waits for an even (0) or odd (1) phase to complete.
  DEVICE void await(u32 parity) const {
    for (u32 done = 0; !done;) {
      asm volatile(
          "{ .reg .pred done; mbarrier.try_wait.parity.shared.b64 done, [%1], %2; selp.u32 %0, 1, 0, done; }"
          : "=r"(done)
          : "r"(shared_address(&state)), "r"(parity)
          : "memory");
    }
    __syncwarp();
  }
};

// Lets later products see the stores and copies to shared memory that this thread has seen.
DEVICE void show_shared_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An operand in shared memory: panels of 128-byte rows, each panel 1024-byte aligned, in which piece i (16
// bytes) of row r lies in place i ^ (r % 8).
struct SharedOperand {
  u32 low;

  // The shuffle keeps it in the uniform registers that products read.
  static DEVICE SharedOperand at(u32 address, u32 panel_bytes) {
    return {__shfl_sync(kAllLanes, (address & 0x3ffff) >> 4 | panel_bytes >> 4 << 16, 0)};
  }

  DEVICE SharedOperand plus(u32 bytes) const { return {low + (bytes >> 4)}; }

  DEVICE u64 descriptor() const {
    constexpr u64 kSwizzle128 = 1ull << 62, kEightRowsBytes = 1024;
    return kSwizzle128 | kEightRowsBytes >> 4 << 32 | low;
  }
};

// Products run in the background from `begin_products` to `await_products`. `pin` keeps the compiler from
// moving other uses of a result's registers in between.

template <u32 kTiles>
DEVICE void pin(float (&result)[kTiles][4]) {
#pragma unroll
  for (auto& tile : result)
    asm volatile("" : "+f"(tile[0]), "+f"(tile[1]), "+f"(tile[2]), "+f"(tile[3])::"memory");
}

DEVICE void resume_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <u32 kTiles>
DEVICE void begin_products(float (&result)[kTiles][4]) {
  pin(result);
  resume_products();
}

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <u32 kTiles>
DEVICE void await_products(float (&result)[kTiles][4]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(result);
}

#define TILE_OF(c, i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define FOUR_TILES_OF(c, i) TILE_OF(c, i), TILE_OF(c, i + 1), TILE_OF(c, i + 2), TILE_OF(c, i + 3)
#define FIRST_16_OPERANDS "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define PRODUCT_IN(type, shape, operands, ...)                                              \
  asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." type "." type " " operands ";" \
               : __VA_ARGS__                                                                \
               : "memory")
#define PRODUCT(...)                 \
  if constexpr (kBf16) {             \
    PRODUCT_IN("bf16", __VA_ARGS__); \
  } else {                           \
    PRODUCT_IN("f16", __VA_ARGS__);  \
  }

// c (64 x 32) += a (64 x 16) . the transpose of b (32 x 16).
template <bool kBf16>
DEVICE void product_64x32_transposed(float (&c)[4][4], const u32 (&a)[4], SharedOperand b) {
  PRODUCT("m64n32k16", "{" FIRST_16_OPERANDS "}, {%16, %17, %18, %19}, %20, 1, 1, 1, 0", FOUR_TILES_OF(c, 0)
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()))
}

// The same, with = in place of += unless `kAdd`.
template <bool kBf16, bool kAdd>
DEVICE void product_64x32_transposed(float (&c)[4][4], SharedOperand a, SharedOperand b) {
  PRODUCT("m64n32k16", "{" FIRST_16_OPERANDS "}, %16, %17, %18, 1, 1, 0, 0", FOUR_TILES_OF(c, 0)
          : "l"(a.descriptor()), "l"(b.descriptor()), "n"(kAdd ? 1 : 0))
}

// c (64 x 128, in 16 tiles) += a (64 x 16) . b (16 x 128, in two panels).
template <bool kBf16>
DEVICE void product_64x128(float (*c)[4], const u32 (&a)[4], SharedOperand b) {
  PRODUCT("m64n128k16",
          "{" FIRST_16_OPERANDS
          ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
          ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
          ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
          "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1",
          FOUR_TILES_OF(c, 0), FOUR_TILES_OF(c, 4), FOUR_TILES_OF(c, 8), FOUR_TILES_OF(c, 12)
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()))
}

#undef PRODUCT
#undef PRODUCT_IN
#undef FIRST_16_OPERANDS
#undef FOUR_TILES_OF
#undef TILE_OF
