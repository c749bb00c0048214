// Requests and their query tokens, read from the caller's length arrays and checked on the way.
#pragma once

#include "interface.h"

DEVICE void raise_fault(u64 faults, Fault fault) { global<u32>(faults + 4 * static_cast<u32>(fault)) = 1; }

// Exact for any n below 2^31.
DEVICE u32 divide(u32 n, Divisor divisor) { return __umulhi(2 * n, divisor.magic) >> divisor.shift; }

DEVICE u32 divide_up(u32 n, u32 divisor) { return (n + divisor - 1) / divisor; }

DEVICE u64 row_of(const Plane& plane, u32 outer, u32 token, u32 head) {
  return plane.base + outer * plane.outer + token * plane.token + head * plane.head;
}

struct alignas(16) Request {
  u32 start;  // of a packed request's tokens
  u32 length;
  u32 q_start;  // of a ragged request's queries
  u32 q_tokens;

  DEVICE int position_of(u32 query) const { return static_cast<int>(length - q_tokens + query); }
};

// A request as the caller gave it.
struct RequestBounds {
  u32 start, end, q_start, q_end;

  DEVICE bool operator!=(const RequestBounds& other) const {
    return ((start ^ other.start) | (end ^ other.end) | (q_start ^ other.q_start) | (q_end ^ other.q_end)) !=
           0;
  }
};

DEVICE RequestBounds fetch_bounds(const Requests& all, u32 index) {
  const bool packed = all.layout == Layout::kPacked;
  RequestBounds bounds{0, load_fresh_u32(all.lengths + 4ull * (index + packed)), 0, all.q_tokens};
  if (packed) bounds.start = load_fresh_u32(all.lengths + 4ull * index);
  if (all.cu_q_lens) {
    bounds.q_start = load_fresh_u32(all.cu_q_lens + 4ull * index);
    bounds.q_end = load_fresh_u32(all.cu_q_lens + 4ull * (index + 1));
  }
  return bounds;
}

// A request with a bad length is empty, and one with bad query bounds has no queries. `on_fault` hears of
// either.
template <typename OnFault>
DEVICE Request check_bounds(const Requests& all, u32 index, RequestBounds bounds, OnFault on_fault) {
  Request request{bounds.start, bounds.end - bounds.start, bounds.q_start, bounds.q_end - bounds.q_start};
  if (bounds.q_start > bounds.q_end || bounds.q_end > all.q_tokens) {
    on_fault(Fault::kQueryLengths);
    request.q_start = request.q_tokens = 0;
  }
  const bool has_prefix = all.shared_prefix == 0 || request.length >= all.shared_prefix + request.q_tokens ||
                          (request.length == 0 && index != 0);
  if (bounds.start > bounds.end || bounds.end > all.capacity || request.length > all.positions ||
      !has_prefix) {
    on_fault(Fault::kLength);
    request.start = request.length = 0;
  }
  return request;
}

struct QueryToken {
  u32 request;
  u32 token;     // in the query planes
  int position;  // negative if it sees no keys
};

// Finds the owner of one of the batch's query tokens, counted across requests.
DEVICE QueryToken find_query_token(const AttentionParams& p, u32 flat, Request& request) {
  const Requests& all = p.requests;
  u32 index = 0, token = flat;
  if (all.cu_q_lens) {
    for (u32 past = all.batch; past - index > 1;) {
      const u32 middle = (index + past) / 2;
      (load_fresh_u32(all.cu_q_lens + 4ull * middle) <= flat ? index : past) = middle;
    }
  } else {
    index = flat / all.q_tokens, token = flat % all.q_tokens;
  }
  request =
      check_bounds(all, index, fetch_bounds(all, index), [&](Fault fault) { raise_fault(p.faults, fault); });
  const u32 query = token - request.q_start;
  return {index, token, query < request.q_tokens ? request.position_of(query) : -1};
}
