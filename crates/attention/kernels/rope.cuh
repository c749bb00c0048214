// Loading a query's or a new key's row, rotated by its position.
#pragma once

#include "interface.h"

// Eight columns from `column` on, not yet widened.
DEVICE Chunk load_columns(Format format, u64 row, u32 column) {
  Chunk columns;
#pragma unroll
  for (u32 i = 0; i < kChunk; ++i) columns.word[i] = load_float_bits(format, row, column + i);
  return columns;
}

// A negative position, or a rotation with no pairs, leaves the columns as they are.
DEVICE void rotate(Format format, u64 row, u32 column, const Chunk& columns, const Rotation& rotation,
                   int position, Values& x) {
  const u32* bits = columns.word;
  if (rotation.pairs == 0 || position < 0) return fill(x, [&](u32 i) { return widen(format, bits[i]); });
  const float* cosines = &global<float>(rotation.cos_sin.base + position * rotation.cos_sin.row);
  const u32 distance = rotation.interleaved ? 1 : rotation.pairs;
#pragma unroll
  for (u32 i = 0; i < kChunk; ++i) {
    // Columns outside the rotated part load pair 0 and drop it, so that the loads need no branch.
    const bool rotated = column + i - rotation.offset < 2 * rotation.pairs;
    const u32 index = rotated ? column + i - rotation.offset : 0;
    const bool second = rotation.interleaved ? index % 2 : index >= rotation.pairs;
    const u32 pair = rotation.interleaved ? index / 2 : index - (second ? distance : 0);
    const float own = widen(format, bits[i]);
    const float other = widen(
        format, load_float_bits(format, row, rotation.offset + index + (second ? -distance : distance)));
    // Products are rounded apart, as on the CPU, so that both store the same bytes.
    const float turned = __fadd_rn(__fmul_rn(own, cosines[pair]),
                                   __fmul_rn(second ? other : -other, cosines[rotation.pairs + pair]));
    x[i] = rotated ? round_to(format, turned) : own;
  }
}
