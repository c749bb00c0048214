// Loading, storing and transposing 8 x 8 matrices.
#include "probe.cuh"

#define LOAD4(layout)                                                                       \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                             \
               : "r"(row)                                                                   \
               : "memory");                                                                 \
  for (u32 i = 0; i < 4; ++i) probe.put(m[i])

#define STORE4(layout)                                                                                    \
  __syncthreads();                                                                                        \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" layout                                                     \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(tile + 4 * (threadIdx.x ^ 5))), \
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])                                                 \
               : "memory");                                                                               \
  __syncthreads();                                                                                        \
  for (u32 i = 0; i < 4; ++i) probe.put(tile[i * THREADS + threadIdx.x])

inline __device__ void run(Probe probe, ProbeParams) {
  __shared__ __align__(16) u32 tile[THREADS * 4];
  for (u32 i = 0; i < 4; ++i) tile[i * THREADS + threadIdx.x] = probe.word();
  __syncthreads();
  const u32 row = shared_address(tile + probe.word() % THREADS * 4);
  u32 m[4];
  LOAD4("");
  LOAD4(".trans");
  RECORD64(
      "{ .reg .b32 t<2>; ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {t0, t1}, [%1]; mov.b64 %0, {t0, "
      "t1}; }",
      "r"(row));
  RECORD32("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];", "r"(row));
  RECORD32("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;", "r"(m[0]));
#if __CUDA_ARCH__ >= 900
  STORE4("");
  STORE4(".trans");
#endif
}
