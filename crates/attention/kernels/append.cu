// Stores new tokens in the cache, a warp to a row: at the caller's slots or, for a fused step with too many
// tokens for the attention kernel to store itself, at the end of each request.
#include "store.cuh"

#if BY_SLOT
using Params = AppendParams;

DEVICE u32 tokens_of(const Params& p) { return p.tokens; }

DEVICE void store(const Params& p, u32 token, u32 side, u32 head) {
  const Cache& cache = p.cache;
  const long long slot =
      p.slot_bytes == 8 ? global<long long>(p.slots + 8ull * token) : global<int>(p.slots + 4ull * token);
  if (slot < 0) return;
  if (slot >= static_cast<long long>(cache.pages) * cache.page_size)
    return raise_fault(p.faults, Fault::kSlot);
  const u32 number = static_cast<u64>(slot) / cache.page_size,
            place = static_cast<u32>(slot) - number * cache.page_size;
  const PageEntry page = has_page_pointers(cache) ? fetch_pointers(cache, number / cache.pages_per_request,
                                                                   number % cache.pages_per_request)
                                                  : PageEntry{number, 0};

  const NewRow row{p.format, new_row_of(p.new_kv, side, 0, token, head), side, head, -1};
  store_row(cache, cache.format, page, place, row, Rotation{}, p.faults);
}
#else
using Params = AttentionParams;

DEVICE u32 tokens_of(const Params& p) { return p.query_tokens; }

DEVICE void store(const Params& p, u32 token, u32 side, u32 head) {
  Request request;
  const QueryToken owner = find_query_token(p, token, request);
  if (owner.position >= 0) store_own_row(p, p.cache.format, request, owner, side, head);
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(KERNEL_PARAMS(Params) p) {
  take_turn();
  const u32 job = blockIdx.x * (THREADS / kWarpSize) + warp_index(), side = job % 2;
  const u32 token = job / 2 / p.cache.kv_heads, head = job / 2 % p.cache.kv_heads;
  if (token < tokens_of(p) && p.new_kv[side].base) store(p, token, side, head);
}
