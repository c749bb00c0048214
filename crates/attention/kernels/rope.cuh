// Loading a query's or a new key's row, rotated by its position.
#pragma once

#include "interface.h"

// Eight columns from `column` on, not yet widened.
DEVICE Chunk load_columns(Format format, u64 row, u32 column) {
  Chunk columns;
  row += column * (bits_of(format) / 8);
#pragma unroll
  for (u32 i = 0; i < kChunk; ++i) columns.word[i] = load_float_bits(format, row, i);
  return columns;
}

// A negative position, or a rotation with no pairs, leaves the columns as they are.
DEVICE void rotate(Format format, u64 row, u32 column, const Chunk& columns, const Rotation& rotation,
                   int position, Values& x) {
  const u32* bits = columns.word;
  if (rotation.pairs == 0 || position < 0) return fill(x, [&](u32 i) { return widen(format, bits[i]); });
  const float* cosines = &global<float>(rotation.cos_sin.base + position * rotation.cos_sin.row);
  // Products are rounded apart, as on the CPU, so that both store the same bytes.
  const auto turn = [&](u32 i, u32 partner, u32 pair, bool second) {
    const float own = widen(format, bits[i]), other = widen(format, partner);
    return round_to(format, __fadd_rn(__fmul_rn(own, cosines[pair]),
                                      __fmul_rn(second ? other : -other, cosines[rotation.pairs + pair])));
  };
  const u32 distance = rotation.interleaved ? 1 : rotation.pairs, first = column - rotation.offset;
  // Usually the eight columns lie in one half, and their partners and angles are neighbours too.
  if (!rotation.interleaved && (rotation.offset | rotation.pairs) % kChunk == 0 &&
      first < 2 * rotation.pairs) {
    const bool second = first >= distance;
    const Chunk partners = load_columns(format, row, second ? column - distance : column + distance);
    cosines += second ? first - distance : first;
    return fill(x, [&](u32 i) { return turn(i, partners.word[i], i, second); });
  }
  fill(x, [&](u32 i) {
    // Columns outside the rotated part load pair 0 and drop it, so that the loads need no branch.
    const bool rotated = first + i < 2 * rotation.pairs;
    const u32 index = rotated ? first + i : 0;
    const bool second = rotation.interleaved ? index % 2 : index >= distance;
    const u32 pair = rotation.interleaved ? index / 2 : index - (second ? distance : 0);
    const float turned =
        turn(i, load_float_bits(format, row, rotation.offset + index + (second ? -distance : distance)), pair,
             second);
    return rotated ? turned : widen(format, bits[i]);
  });
}
