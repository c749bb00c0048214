// How each cache format becomes tensor-core operands.
//
// ldmatrix moves 16-bit units. A unit of a quantised cache holds 2 or 4 codes, and part i of a register is
// code i of both its units. That shuffles the columns, so queries are staged, and outputs read back, in the
// same order.
#pragma once

#include "formats.cuh"

template <Format kFormat>
struct Operands {
  static constexpr u32 kParts = 16 / bits_of(kFormat);
  // Quantised codes are exact in f16.
  static constexpr Format kCompute = kFormat == Format::kBf16 ? Format::kBf16 : Format::kF16;
  static constexpr bool kBf16 = kCompute == Format::kBf16;

  // Integer operands are codes minus this, so that they are centred on 0.
  static constexpr float kCentre = kFormat == Format::kInt4 ? 8 : 0;
  // Operands are codes over this.
  static constexpr float kUnit = kFormat == Format::kFp8 && !CONVERTS_FP8 ? 256 : 1;

  // Keys' 4-bit codes are used as they lie, as uncentred subnormals, which saves a subtraction. Values' are
  // not, because a long sum would show the rounding of their mean.
  static constexpr bool kRawKeys = kFormat == Format::kInt4;
  static constexpr float kKeyUnit = kRawKeys ? 0x1p24f : kUnit;

  static DEVICE u32 key_part(u32 units, u32 i) {
    return kRawKeys ? (units >> (i / 2 * 8)) & (0x000f000fu << (i % 2 * 4)) : part(units, i);
  }

  // What to multiply part i of a query by, as a raw high nibble is 16 times its code.
  static DEVICE float query_weight(u32 i) { return kRawKeys && i % 2 ? 1.0f / 16 : 1; }

  static DEVICE u32 part(u32 units, u32 i) {
    if constexpr (kFormat == Format::kFp8) {
#if CONVERTS_FP8
      return fp8x2_to_f16x2(__byte_perm(units, 0, 0x3120) >> (16 * i));
#else
      // The fields move into an f16's, whose exponent bias is 8 more. Adding 1 to NaN's all-ones code carries
      // into the exponent's top bit, which is then set.
      const u32 high = i ? units : units << 8, magnitude = high >> 1 & 0x3f803f80;
      return (high & 0x80008000) | magnitude | ((magnitude + 0x00800080) & 0x40004000);
#endif
    } else if constexpr (kFormat == Format::kInt8) {
      // A byte in the mantissa of 1024 adds its value; flipping its top bit adds 128.
      return subtract_f16x2(mask_and_flip(units >> (8 * i), 0x00ff00ff, 0x64806480), 0x64806480);
    } else if constexpr (kFormat == Format::kInt4) {
      // The same with 1024 for a low nibble, and 64 for a high one.
      const u32 bytes = units >> (i / 2 * 8);
      return i % 2 ? subtract_f16x2(mask_and_flip(bytes, 0x00f000f0, 0x54005400), 0x54805480)
                   : subtract_f16x2(mask_and_flip(bytes, 0x000f000f, 0x64006400), 0x64086408);
    } else {
      return units;
    }
  }

  // Where a query's column goes. A product's step takes one part of two neighbouring 16-byte pieces of a key.
  static DEVICE u32 staged_column(u32 column) {
    const u32 piece = column / (8 * kParts), unit = column / kParts % 8, i = column % kParts;
    return 16 * (piece / 2 * kParts + i) + 8 * (piece % 2) + unit;
  }

  // The output column that is column `unit` of accumulator `tile`.
  static DEVICE u32 output_column(u32 tile, u32 unit) {
    return (tile / kParts * 8 + unit) * kParts + tile % kParts;
  }
};

// The byte offset of a 16-byte piece in a tile of rows, permuted so that 8 rows' pieces fall in different
// banks.
template <u32 kRowBytes>
DEVICE u32 swizzled(u32 row, u32 piece) {
  constexpr u32 kPieces = kRowBytes < 128 ? kRowBytes / 16 : 8;
  return row * kRowBytes + 16 * (piece ^ (row / (8 / kPieces) % kPieces));
}

// Moves a swizzled address in a 128-byte aligned tile on by constant rows and pieces, in at most one
// instruction. They must share no set bits with the row and piece that the address has.
template <u32 kRowBytes>
DEVICE u32 moved(u32 address, u32 rows, u32 pieces) {
  constexpr u32 kBankBits = 0x70;
  const u32 offset = swizzled<kRowBytes>(rows, pieces);
  return (address ^ (offset & kBankBits)) + (offset & ~kBankBits);
}
