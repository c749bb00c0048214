// Logic, shifts and bit fields.
#include "probe.cuh"

inline __device__ void run(Probe probe, ProbeParams) {
  const u32 a = probe.integer(), b = probe.word(), c = probe.word();
  const u32 by = c % 70, length = b % 40, selectors = c & 0xffff;
  const u64 x = probe.wide_integer(), y = probe.wide_integer();
  const u16 m = a, n = b;
  BINARY("and.b32");
  BINARY("or.b32");
  BINARY("xor.b32");
  UNARY("not.b32");
  UNARY("popc.b32");
  UNARY("clz.b32");
  UNARY("brev.b32");
  UNARY("bfind.u32");
  UNARY("bfind.s32");
  UNARY("bfind.shiftamt.u32");
  RECORD32("shl.b32 %0, %1, %2;", "r"(a), "r"(by));
  RECORD32("shr.u32 %0, %1, %2;", "r"(a), "r"(by));
  RECORD32("shr.s32 %0, %1, %2;", "r"(a), "r"(by));
  RECORD64("shl.b64 %0, %1, %2;", "l"(x), "r"(by));
  RECORD64("shr.u64 %0, %1, %2;", "l"(x), "r"(by));
  RECORD64("shr.s64 %0, %1, %2;", "l"(x), "r"(by));
  RECORD16("shl.b16 %0, %1, %2;", "h"(m), "r"(by));
  RECORD16("shr.u16 %0, %1, %2;", "h"(m), "r"(by));
  RECORD16("shr.s16 %0, %1, %2;", "h"(m), "r"(by));
  RECORD64("xor.b64 %0, %1, %2;", "l"(x), "l"(y));
  RECORD32("popc.b64 %0, %1;", "l"(x));
  RECORD32("clz.b64 %0, %1;", "l"(x));
  RECORD32("shf.l.wrap.b32 %0, %1, %2, %3;", "r"(a), "r"(b), "r"(by));
  RECORD32("shf.r.wrap.b32 %0, %1, %2, %3;", "r"(a), "r"(b), "r"(by));
  RECORD32("shf.l.clamp.b32 %0, %1, %2, %3;", "r"(a), "r"(b), "r"(by));
  RECORD32("shf.r.clamp.b32 %0, %1, %2, %3;", "r"(a), "r"(b), "r"(by));
  RECORD32("prmt.b32 %0, %1, %2, %3;", "r"(a), "r"(b), "r"(selectors));
  RECORD32("bfe.u32 %0, %1, %2, %3;", "r"(a), "r"(by), "r"(length));
  RECORD32("bfe.s32 %0, %1, %2, %3;", "r"(a), "r"(by), "r"(length));
  RECORD32("bfi.b32 %0, %1, %2, %3, %4;", "r"(a), "r"(b), "r"(by), "r"(length));
  RECORD32("lop3.b32 %0, %1, %2, %3, 0xea;", "r"(a), "r"(b), "r"(c));
  RECORD32("lop3.b32 %0, %1, %2, %3, 0x1d;", "r"(a), "r"(b), "r"(c));
  RECORD32("mov.b32 %0, {%1, %2};", "h"(m), "h"(n));
  RECORD64("mov.b64 %0, {%1, %2, %2, %1};", "h"(m), "h"(n));
  RECORD16("{ .reg .b16 low; mov.b32 {low, %0}, %1; }", "r"(b));
}
