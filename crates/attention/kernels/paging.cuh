// From a token to its rows in the cache, for every layout. Fetching a page's entry is apart from using it, so
// that a loop can fetch ahead.
#pragma once

#include "requests.cuh"

// A page's number, or with page pointers the addresses of its keys and of its values.
struct alignas(16) PageEntry {
  u64 keys, values;
};

DEVICE bool has_page_pointers(const Cache& cache) { return cache.sides[kKeys].pointers.base != 0; }

DEVICE u64 pointer_address(const Cache& cache, u32 side, u32 row, u32 column) {
  return cache.sides[side].pointers.base + row * cache.sides[side].pointers.row + 8ull * column;
}

DEVICE u64 number_address(const Requests& all, u32 request, u32 column) {
  return all.page_table.base + request * all.page_table.row + 4ull * column;
}

DEVICE PageEntry fetch_pointers(const Cache& cache, u32 row, u32 column) {
  return {load_fresh_u64(pointer_address(cache, kKeys, row, column)),
          load_fresh_u64(pointer_address(cache, kValues, row, column))};
}

// `token` counts from the start of the request's first page, so it includes a packed request's start.
DEVICE PageEntry fetch_page(const AttentionParams& p, u32 request, u32 token) {
  const u32 column = divide(token, p.by_page_size);
  if (p.requests.layout == Layout::kPaged) {
    return {load_fresh_u32(number_address(p.requests, request, column)), 0};
  }
  if (has_page_pointers(p.cache)) return fetch_pointers(p.cache, request, column);
  return {p.requests.layout == Layout::kDense ? request : 0, 0};
}

#if __CUDA_ARCH__ >= 800
// Replaces an entry of the same request, in shared memory, as part of the open group of copies. Loads return
// in order, so a plain one would stall behind every copy in flight.
DEVICE void copy_page_async(const AttentionParams& p, u32 request, u32 token, PageEntry& entry) {
  const u32 column = divide(token, p.by_page_size);
  if (p.requests.layout == Layout::kPaged) {
    copy_async<4>(shared_address(&entry.keys), number_address(p.requests, request, column));
  } else if (has_page_pointers(p.cache)) {
    copy_async<8>(shared_address(&entry.keys), pointer_address(p.cache, kKeys, request, column));
    copy_async<8>(shared_address(&entry.values), pointer_address(p.cache, kValues, request, column));
  }
}
#endif

DEVICE u32 place_in_page(const AttentionParams& p, u32 token) {
  return token - divide(token, p.by_page_size) * p.cache.page_size;
}

DEVICE bool is_good_page(const Cache& cache, PageEntry page) {
  if (!has_page_pointers(cache)) return page.keys < cache.pages;
  return page.keys != 0 && page.values != 0 && (page.keys | page.values) % 16 == 0;
}

struct CacheRow {
  u64 data;
  u64 affine;  // integer formats only
};

DEVICE CacheRow locate_row(const Cache& cache, u32 side, PageEntry page, u32 place, u32 head) {
  const bool pointers = has_page_pointers(cache);
  const u64 origin = !pointers ? 0 : side == kKeys ? page.keys : page.values;
  const u32 number = pointers ? 0 : static_cast<u32>(page.keys);
  return {origin + row_of(cache.sides[side].data, number, place, head),
          origin + row_of(cache.sides[side].scales, number, place, head)};
}

// Both rows of a token. They are `absent` if it is not `wanted` or if its page is bad, which is a fault to
// `report`.
DEVICE void locate_token(const AttentionParams& p, PageEntry page, u32 token, u32 head, bool wanted,
                         u64 absent, CacheRow (&rows)[2], bool report = true) {
  const bool good = is_good_page(p.cache, page);
  const u32 place = place_in_page(p, token);
#pragma unroll
  for (u32 side = 0; side < 2; ++side) rows[side] = locate_row(p.cache, side, page, place, head);
  if (wanted && good) return;
  if (wanted && report) raise_fault(p.faults, Fault::kPage);
  rows[kKeys] = rows[kValues] = {absent, absent};
}

DEVICE void prefetch_row(const Cache& cache, u32 side, CacheRow row) {
  if (side == kValues && cache.v_in_k) return;
  const u32 bytes = cache.sides[side].dim / kChunk * bits_of(cache.format);
#pragma unroll 1
  for (u32 offset = 0; offset < bytes; offset += 128) prefetch_line(row.data + offset);
  if (is_integer(cache.format)) prefetch_line(row.affine);
}

DEVICE bool is_good_scale(float scale) { return scale > 0 && scale < infinity(); }

// An fp8 cache's scale for one head; 1 for other formats.
DEVICE float head_scale(const Cache& cache, Format format, u32 side, u32 head, u64 faults) {
  if (format != Format::kFp8) return 1;
  const Plane& scales = cache.sides[side].scales;
  const float scale = scales.base ? global<float>(scales.base + head * scales.head) : cache.sides[side].scale;
  if (!is_good_scale(scale)) raise_fault(faults, Fault::kScale);
  return scale;
}
