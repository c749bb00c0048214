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

  DEVICE bool operator!=(const Request& other) const {
    return start != other.start || length != other.length || q_start != other.q_start ||
           q_tokens != other.q_tokens;
  }
};

// A request with a bad length is empty, and one with bad query bounds has no queries. Either is a fault if
// `report`, which is off while the previous kernel may still be writing the lengths.
DEVICE Request read_request(const AttentionParams& p, u32 index, bool report) {
  const Requests& all = p.requests;
  const bool packed = all.layout == Layout::kPacked;
  const u32 start = packed ? load_fresh_u32(all.lengths + 4ull * index) : 0;
  const u32 end = load_fresh_u32(all.lengths + 4ull * (index + packed));
  const u32 q_start = all.cu_q_lens ? load_fresh_u32(all.cu_q_lens + 4ull * index) : 0;
  const u32 q_end = all.cu_q_lens ? load_fresh_u32(all.cu_q_lens + 4ull * (index + 1)) : all.q_tokens;

  Request request{start, end - start, q_start, q_end - q_start};
  if (q_start > q_end || q_end > all.q_tokens) {
    if (report) raise_fault(p.faults, Fault::kQueryLengths);
    request.q_start = request.q_tokens = 0;
  }
  const bool has_prefix = all.shared_prefix == 0 || request.length >= all.shared_prefix + request.q_tokens ||
                          (request.length == 0 && index != 0);
  if (start > end || end > all.capacity || request.length > all.positions || !has_prefix) {
    if (report) raise_fault(p.faults, Fault::kLength);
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
  request = read_request(p, index, true);
  const u32 query = token - request.q_start;
  return {index, token, query < request.q_tokens ? request.position_of(query) : -1};
}
