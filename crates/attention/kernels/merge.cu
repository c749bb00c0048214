// Merges attention results by their log-sum-exps, a warp to a row.
#include "queries.cuh"
#include "state.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(KERNEL_PARAMS(MergeParams) p) {
  take_turn();
  const u32 job = blockIdx.x * (THREADS / kWarpSize) + warp_index(), row = job / p.heads,
            head = job % p.heads;
  if (row >= p.rows) return;
#pragma unroll 1
  for (u32 column = 4 * lane_index(); column < p.dim; column += 4 * kWarpSize) {
    State state = State::empty();
#pragma unroll 2
    for (u32 part = 0; part < p.parts; ++part) {
      const float lse = global<float>(row_of(p.lses, row, part, head));
      const auto value = [&](u32 i) {
        return widen(p.format, load_float_bits(p.format, row_of(p.values, row, part, head), column + i));
      };
      const State stored{{value(0), value(1), value(2), value(3)}, lse * kLog2E, 1};
      if (lse != -infinity()) state.absorb<1>({stored});
    }
    state.conclude(p.lse.base && column == 0 ? row_of(p.lse, row, 0, head) : 0);
    store_four_floats(p.format, row_of(p.out, row, 0, head), column, state.sum);
  }
}
