// Integer arithmetic and comparisons.
#include "probe.cuh"

inline __device__ void run(Probe probe, ProbeParams) {
  const u32 a = probe.integer(), b = probe.integer(), c = probe.integer();
  const u64 x = probe.wide_integer(), y = probe.wide_integer();
  const u16 m = a, n = b;
  BINARY("add.s32");
  BINARY("sub.s32");
  BINARY("mul.lo.s32");
  BINARY("mul.hi.s32");
  BINARY("mul.hi.u32");
  BINARY("mul24.lo.s32");
  BINARY("min.s32");
  BINARY("min.u32");
  BINARY("max.s32");
  BINARY("max.u32");
  UNARY("abs.s32");
  UNARY("neg.s32");
  TERNARY("mad.lo.s32");
  TERNARY("mad.hi.u32");
  RECORD64("mul.wide.s32 %0, %1, %2;", "r"(a), "r"(b));
  RECORD64("mul.wide.u32 %0, %1, %2;", "r"(a), "r"(b));
  RECORD64("mad.wide.s32 %0, %1, %2, %3;", "r"(a), "r"(b), "l"(x));
  RECORD64("add.s64 %0, %1, %2;", "l"(x), "l"(y));
  RECORD64("sub.s64 %0, %1, %2;", "l"(x), "l"(y));
  RECORD64("mul.lo.s64 %0, %1, %2;", "l"(x), "l"(y));
  RECORD64("mul.hi.s64 %0, %1, %2;", "l"(x), "l"(y));
  RECORD64("mul.hi.u64 %0, %1, %2;", "l"(x), "l"(y));
  RECORD64("min.s64 %0, %1, %2;", "l"(x), "l"(y));
  RECORD64("max.u64 %0, %1, %2;", "l"(x), "l"(y));
  RECORD16("add.s16 %0, %1, %2;", "h"(m), "h"(n));
  RECORD16("mul.lo.s16 %0, %1, %2;", "h"(m), "h"(n));
  RECORD16("mul.hi.s16 %0, %1, %2;", "h"(m), "h"(n));
  RECORD16("mul.hi.u16 %0, %1, %2;", "h"(m), "h"(n));
  RECORD16("min.s16 %0, %1, %2;", "h"(m), "h"(n));
  RECORD16("max.u16 %0, %1, %2;", "h"(m), "h"(n));
  RECORD32("mul.wide.s16 %0, %1, %2;", "h"(m), "h"(n));
  RECORD32("mul.wide.u16 %0, %1, %2;", "h"(m), "h"(n));
  COMPARE("lt.s32", "r"(a), "r"(b));
  COMPARE("ge.u32", "r"(a), "r"(b));
  COMPARE("eq.b32", "r"(a), "r"(b));
  COMPARE("le.s64", "l"(x), "l"(y));
  COMPARE("gt.u64", "l"(x), "l"(y));
  COMPARE("lt.s16", "h"(m), "h"(n));
  COMPARE("ne.b16", "h"(m), "h"(n));
  // Division by zero, and overflow, are unspecified.
  RECORD32("div.s32 %0, %1, %2;", "r"(a), "r"((b & ~3) | 2));
  RECORD32("rem.s32 %0, %1, %2;", "r"(a), "r"((b & ~3) | 2));
  RECORD32("div.u32 %0, %1, %2;", "r"(a), "r"((b & ~3) | 2));
  RECORD32("rem.u32 %0, %1, %2;", "r"(a), "r"((b & ~3) | 2));
  RECORD64("div.s64 %0, %1, %2;", "l"(x), "l"((y & ~3ull) | 2));
}
