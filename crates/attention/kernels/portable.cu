// Attention on CUDA cores, in f32, for what the tensor-core kernels do not take: GPUs before SM 80, f32
// queries, head sizes past 256, and rows that are not 16-byte aligned.
#include "finish.cuh"
#include "store.cuh"

constexpr u32 kMostKeyDim = 576, kMostValueDim = 512;
static_assert(TILE == THREADS && THREADS >= kMostValueDim / kChunk && ROWS % 4 == 0);

struct LoopMemory {
  alignas(16) float queries[kMostKeyDim][ROWS];
  alignas(16) float weights[TILE][ROWS];
  u64 value_rows[TILE];
  Affine value_affines[TILE];
};

struct Shared {
  union {
    ScheduleMemory<THREADS> schedule;
    LoopMemory loop;
    alignas(16) float sums[ROWS][THREADS][kChunk];
  };
  Work work;
  QueryRow rows[ROWS];
  float peak[ROWS], weight[ROWS], shrink[ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void stage_queries(const AttentionParams& p, Shared& shared) {
  const float key_scale = head_scale(p.cache, p.cache.format, kKeys, shared.work.kv_head, p.faults);
#pragma unroll 1
  for (u32 index = warp_index(); index < ROWS; index += THREADS / kWarpSize) {
    const QueryRow row = describe_row(p, shared.work, index, key_scale);
#pragma unroll 1
    for (u32 column = lane_index() * kChunk; column < p.cache.sides[kKeys].dim;
         column += kWarpSize * kChunk) {
      Values x;
      load_query(p, row, column, x);
#pragma unroll
      for (u32 i = 0; i < kChunk; ++i) shared.loop.queries[column + i][index] = x[i];
    }
    if (lane_index() == 0)
      shared.rows[index] = row, shared.peak[index] = -infinity(), shared.weight[index] = 0;
  }
}

DEVICE Affine load_affine(Format format, CacheRow row) {
  if (!is_integer(format) || row.data == 0) return {0, 1};
  return {global<float>(row.affine), global<float>(row.affine + 4)};
}

DEVICE void dequantise(Format format, const Chunk& chunk, Affine affine, Values& x) {
  decode(format, chunk, x);
  if (!is_integer(format)) return;
#pragma unroll
  for (float& value : x) value = (value - affine.zero) * affine.scale;
}

// Each thread scores one key against every row.
DEVICE void score_key(const AttentionParams& p, Shared& shared, u32 key) {
  const Work& work = shared.work;
  const Format format = p.cache.format;
  const u32 token = work.request.start + key, bytes = bits_of(format);
  const bool wanted = key < work.key_end;
  CacheRow rows[2];
  locate_token(p, wanted ? fetch_page(p, work.request_index, token) : PageEntry{}, token, work.kv_head,
               wanted, 0, rows);

  float products[ROWS] = {};
  if (rows[kKeys].data) {
#pragma unroll
    for (u32 side = 0; side < 2; ++side) prefetch_row(p.cache, side, rows[side]);
    const Affine affine = load_affine(format, rows[kKeys]);
    const u32 chunks = p.cache.sides[kKeys].dim / kChunk;
    Chunk next = load_chunk(rows[kKeys].data, bytes);
#pragma unroll 1
    for (u32 chunk = 0; chunk < chunks; ++chunk) {
      Values x;
      dequantise(format, next, affine, x);
      if (chunk + 1 < chunks) next = load_chunk(rows[kKeys].data + (chunk + 1) * bytes, bytes);
#pragma unroll
      for (u32 i = 0; i < kChunk; ++i) {
#pragma unroll
        for (u32 row = 0; row < ROWS; ++row)
          products[row] += x[i] * shared.loop.queries[chunk * kChunk + i][row];
      }
    }
  }
  shared.loop.value_rows[threadIdx.x] = rows[kValues].data;
  shared.loop.value_affines[threadIdx.x] = load_affine(format, rows[kValues]);
#pragma unroll
  for (u32 index = 0; index < ROWS; ++index) {
    const QueryRow& row = shared.rows[index];
    shared.loop.weights[threadIdx.x][index] =
        adjust_score(p, products[index] * row.factor, key, work.key_end, row.position, row.slope);
  }
}

// Each warp turns some rows' scores into weights.
DEVICE void weigh_rows(Shared& shared) {
#pragma unroll 1
  for (u32 row = warp_index(); row < ROWS; row += THREADS / kWarpSize) {
    const float before = shared.peak[row];
    float peak = before, weight = 0;
#pragma unroll
    for (u32 first = 0; first < TILE; first += kWarpSize)
      peak = fmaxf(peak, shared.loop.weights[first + lane_index()][row]);
    peak = lanes_max(peak);
#pragma unroll
    for (u32 first = 0; first < TILE; first += kWarpSize) {
      float& score = shared.loop.weights[first + lane_index()][row];
      weight += score = exp2_fast(score - reference_of(peak));
    }
    weight = lanes_sum(weight);
    __syncwarp();
    if (lane_index() == 0) {
      const float shrink = exp2_fast(before - reference_of(peak));
      shared.peak[row] = peak, shared.weight[row] = shared.weight[row] * shrink + weight,
      shared.shrink[row] = shrink;
    }
  }
}

// Each thread sums one chunk of columns over every `step`-th key.
DEVICE void sum_values(Format format, const Shared& shared, u32 chunk, u32 first, u32 step, u32 keys,
                       Values (&sums)[ROWS]) {
#pragma unroll
  for (u32 row = 0; row < ROWS; ++row) {
#pragma unroll
    for (float& sum : sums[row]) sum *= shared.shrink[row];
  }
  const auto load = [&](u32 key) {
    const u64 row = key < keys ? shared.loop.value_rows[key] : 0;
    return row ? load_chunk(row + chunk * bits_of(format), bits_of(format)) : Chunk{};
  };
  Chunk next = load(first);
#pragma unroll 1
  for (u32 key = first; key < keys; key += step) {
    Values x;
    dequantise(format, next, shared.loop.value_affines[key], x);
    next = load(key + step);
#pragma unroll
    for (u32 row = 0; row < ROWS; ++row) {
#pragma unroll
      for (u32 i = 0; i < kChunk; ++i) sums[row][i] += shared.loop.weights[key][row] * x[i];
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    KERNEL_NAME(KERNEL_PARAMS(AttentionParams) p) {
  extern __shared__ __align__(16) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Work& work = shared.work;
  Scheduler<THREADS, ROWS, kWarpSize>{p, shared.schedule, shared.work}.run();
  if (work.rows == 0) return;
  store_new_tokens<THREADS>(p, p.cache.format, work);
  clear_split_state<THREADS>(p, work);
  stage_queries(p, shared);
  __syncthreads();

  const u32 chunks = p.cache.sides[kValues].dim / kChunk, groups = THREADS / chunks,
            group = threadIdx.x / chunks;
  Values sums[ROWS] = {};
#pragma unroll 1
  for (u32 key = work.key_begin; key < work.key_end; key += TILE) {
    score_key(p, shared, key + threadIdx.x);
    __syncthreads();
    weigh_rows(shared);
    __syncthreads();
    if (group < groups)
      sum_values(p.cache.format, shared, threadIdx.x % chunks, group, groups, min(TILE, work.key_end - key),
                 sums);
    __syncthreads();
  }

#pragma unroll
  for (u32 row = 0; row < ROWS; ++row) {
#pragma unroll
    for (u32 i = 0; i < kChunk; ++i) shared.sums[row][threadIdx.x][i] = sums[row][i];
  }
  __syncthreads();

  const float value_scale = head_scale(p.cache, p.cache.format, kValues, work.kv_head, p.faults);
  finish_block<THREADS, kMostValueDim>(p, work, shared.rows, [&](u32 row, u32 column) {
    State state{{0, 0, 0, 0}, shared.peak[row], shared.weight[row]};
#pragma unroll 1
    for (u32 i = 0; i < groups; ++i) {
      const float4 part =
          *reinterpret_cast<const float4*>(&shared.sums[row][i * chunks + column / kChunk][column % kChunk]);
      state.sum.x += part.x, state.sum.y += part.y, state.sum.z += part.z, state.sum.w += part.w;
    }
    state.scale_sum(value_scale);
    return state;
  });
}
