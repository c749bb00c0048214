// Reading, writing and quantising elements, eight at a time.
#pragma once

#include "ptx.cuh"

enum class Format : u32 { kF32, kF16, kBf16, kFp8, kInt8, kInt4 };

constexpr u32 kChunk = 8;
using Values = float[kChunk];

// Also the bytes in a chunk.
__device__ constexpr u32 bits_of(Format format) {
  return format == Format::kF32 ? 32 : format <= Format::kBf16 ? 16 : format == Format::kInt4 ? 4 : 8;
}

__device__ constexpr bool is_integer(Format format) { return format >= Format::kInt8; }

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

// Float formats. Loading is apart from widening so that several loads can be in flight.

DEVICE u32 load_float_bits(Format format, u64 row, u32 column) {
  return format == Format::kF32 ? global<u32>(row + 4 * column) : global<u16>(row + 2 * column);
}

DEVICE float widen(Format format, u32 bits) {
  return format == Format::kF16 ? from_f16(bits)
                                : __uint_as_float(format == Format::kF32 ? bits : bits << 16);
}

DEVICE u32 narrow_pair(Format format, float low, float high) {
  return format == Format::kF16 ? to_f16x2(low, high) : to_bf16x2(low, high);
}

DEVICE float round_to(Format format, float x) {
  return format == Format::kF32 ? x : widen(format, narrow_pair(format, x, x));
}

DEVICE void store_four_floats(Format format, u64 row, u32 column, float4 x) {
  if (format == Format::kF32) {
    float* target = &global<float>(row + 4 * column);
    target[0] = x.x, target[1] = x.y, target[2] = x.z, target[3] = x.w;
    return;
  }
  const uint2 pairs{narrow_pair(format, x.x, x.y), narrow_pair(format, x.z, x.w)};
  if (row % sizeof(pairs) == 0) {
    global<uint2>(row + 2 * column) = pairs;
  } else {
    u16* target = &global<u16>(row + 2 * column);
    target[0] = pairs.x, target[1] = pairs.x >> 16, target[2] = pairs.y, target[3] = pairs.y >> 16;
  }
}

// fp8 e4m3, bit for bit as on the host.

DEVICE float from_fp8(u32 code) {
  const float magnitude = from_f16((code & 0x7f) == 0x7f ? 0x7fff : (code & 0x7f) << 7) * 256;
  return code & 0x80 ? -magnitude : magnitude;
}

DEVICE u32 to_fp8(float x) {
  const float magnitude = fminf(fabsf(x), 448);
  const u32 bits = __float_as_uint(magnitude);
  const u32 code = magnitude < 0x1p-6f ? __float2int_rn(magnitude * 512)
                                       : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  return x != x ? 0x7f : code | (__float_as_uint(x) >> 24 & 0x80);
}

// value = (code - zero) * scale
struct alignas(8) Affine {
  float zero, scale;
};

constexpr float kSmallestScale = 0x1p-60f;

__device__ constexpr float lowest_code(Format format) { return format == Format::kInt8 ? -128 : 0; }
__device__ constexpr float highest_code(Format format) { return format == Format::kInt8 ? 127 : 15; }

// The floors on the scale keep `zero` a whole number that f32 holds exactly, and an all-zero row finite.
DEVICE Affine fit_range(Format format, float least, float most) {
  const float step = __fdiv_rn(most - least, highest_code(format) - lowest_code(format));
  const float scale = fmaxf(fmaxf(step, fmaxf(fabsf(least), fabsf(most)) * 0x1p-16f), kSmallestScale);
  return {lowest_code(format) - rintf(__fdiv_rn(least, scale)), scale};
}

// Eight elements as they lie in memory.
struct Chunk {
  u32 word[8];
};

DEVICE Chunk encode(Format format, const Values& x, Affine affine) {
  Chunk chunk{};
  if (format == Format::kF32) {
#pragma unroll
    for (u32 i = 0; i < kChunk; ++i) chunk.word[i] = __float_as_uint(x[i]);
  } else if (bits_of(format) == 16) {
#pragma unroll
    for (u32 i = 0; i < kChunk / 2; ++i) chunk.word[i] = narrow_pair(format, x[2 * i], x[2 * i + 1]);
  } else {
    const u32 bits = bits_of(format);
    u64 codes = 0;
#pragma unroll
    for (u32 i = 0; i < kChunk; ++i) {
      const float scaled = __fdiv_rn(x[i], affine.scale);
      const float level =
          fminf(fmaxf(rintf(scaled) + affine.zero, lowest_code(format)), highest_code(format));
      const u32 code = format == Format::kFp8 ? to_fp8(scaled) : __float2int_rn(level) & 0xff;
      codes |= static_cast<u64>(code) << (i * bits);
    }
    chunk.word[0] = codes, chunk.word[1] = codes >> 32;
  }
  return chunk;
}

template <typename ValueAt>
DEVICE void fill(Values& x, ValueAt value_at) {
#pragma unroll
  for (u32 i = 0; i < kChunk; ++i) x[i] = value_at(i);
}

// Gives codes, for the quantised formats: the caller applies `zero` and `scale`.
DEVICE void decode(Format format, const Chunk& chunk, Values& x) {
  const auto half = [&](u32 i) { return chunk.word[i / 2] >> (i % 2 * 16); };
  const auto byte = [&](u32 i) { return chunk.word[i / 4] >> (i % 4 * 8); };
  if (format == Format::kF16) {
    fill(x, [&](u32 i) { return widen(Format::kF16, half(i)); });
  } else if (format == Format::kBf16) {
    fill(x, [&](u32 i) { return widen(Format::kBf16, half(i)); });
  } else if (format == Format::kF32) {
    fill(x, [&](u32 i) { return __uint_as_float(chunk.word[i]); });
  } else if (format == Format::kFp8) {
    fill(x, [&](u32 i) { return from_fp8(byte(i)); });
  } else if (format == Format::kInt8) {
    fill(x, [&](u32 i) { return static_cast<float>(static_cast<signed char>(byte(i))); });
  } else {
    fill(x, [&](u32 i) { return static_cast<float>(chunk.word[0] >> (4 * i) & 15); });
  }
}

DEVICE bool is_vector_aligned(u64 address, u32 bytes) { return (address & (min(bytes, 16u) - 1)) == 0; }

DEVICE Chunk load_chunk(u64 address, u32 bytes) {
  Chunk chunk{};
  u32* word = chunk.word;
  if (!is_vector_aligned(address, bytes)) {
    // Last byte first, shifting the rest up, because registers cannot be indexed at run time.
#pragma unroll 1
    for (u32 left = bytes; left > 0; --left) {
#pragma unroll
      for (u32 i = 7; i > 0; --i) word[i] = word[i] << 8 | word[i - 1] >> 24;
      word[0] = word[0] << 8 | global<u8>(address + left - 1);
    }
  } else if (bytes >= 16) {
    const uint4 low = global<uint4>(address), high = bytes == 32 ? global<uint4>(address + 16) : uint4{};
    chunk = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  } else {
    word[0] = global<u32>(address);
    if (bytes == 8) word[1] = global<u32>(address + 4);
  }
  return chunk;
}

DEVICE void store_chunk(u64 address, u32 bytes, Chunk chunk) {
  u32* word = chunk.word;
  if (!is_vector_aligned(address, bytes)) {
#pragma unroll 1
    for (u32 byte = 0; byte < bytes; ++byte) {
      global<u8>(address + byte) = word[0];
#pragma unroll
      for (u32 i = 0; i < 7; ++i) word[i] = word[i] >> 8 | word[i + 1] << 24;
      word[7] >>= 8;
    }
  } else if (bytes >= 16) {
    global<uint4>(address) = {word[0], word[1], word[2], word[3]};
    if (bytes == 32) global<uint4>(address + 16) = {word[4], word[5], word[6], word[7]};
  } else if (bytes == 8) {
    global<uint2>(address) = {word[0], word[1]};
  } else {
    global<u32>(address) = word[0];
  }
}
