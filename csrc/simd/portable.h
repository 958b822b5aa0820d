// Any little-endian processor, through the compiler's own vectors. types.h says what each
// function does.
#pragma once

namespace halfbyte::HALFBYTE_ISA {
constexpr int kLanes = 4;
}

#include "types.h"

namespace halfbyte::HALFBYTE_ISA {

HALFBYTE_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }

template <class Small>
HALFBYTE_INLINE I32 widen(const Small* p) {
  return I32{load<Small>(p), load<Small>(p + 1), load<Small>(p + 2), load<Small>(p + 3)};
}

HALFBYTE_INLINE U16 widen_to_16(const int8_t* p) { return __builtin_convertvector(widen(p), U16); }

HALFBYTE_INLINE F32 widen_half(const void* p) {
  const I32 half = widen(static_cast<const uint16_t*>(p)), magnitude = half & 0x7fff;
  const I32 normal = (magnitude << 13) + (magnitude < 0x7c00 ? 112 << 23 : 224 << 23);
  const I32 subnormal = I32(__builtin_convertvector(magnitude, F32) * 0x1p-24f);
  return F32(U32(magnitude < 0x400 ? subnormal : normal) | U32(half & 0x8000) << 16);
}

HALFBYTE_INLINE U32 gather(const void* base, I32 offsets) {
  U32 words{};
  for (int i = 0; i < kLanes; ++i) {
    words[i] = load<uint32_t>(static_cast<const char*>(base) + offsets[i]);
  }
  return words;
}

__attribute__((noinline)) inline U32 lookup(U32 table, U32 indices) {
  using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
  Bytes found{};
  for (int i = 0; i < kVectorBytes; ++i) found[i] = Bytes(table)[Bytes(indices)[i]];
  return U32(found);
}

template <int kCount>
HALFBYTE_INLINE void lookup_words(const uint32_t* table, const uint8_t* indices,
                                  U32 (&found)[kCount]) {
  for (int i = 0; i < kCount; ++i) {
    const auto at = [&](int lane) {
      return table[index_in<kCount>(load<uint32_t>(indices + 4 * lane), i)];
    };
    found[i] = U32{at(0), at(1), at(2), at(3)};
  }
}

using Dot = int16_t __attribute__((vector_size(kVectorBytes)));
using GroupSum = I32;

constexpr int tile_tokens(bool) { return 4; }

constexpr int dot_depth(int bits) { return depth_of_16_bit_sums(bits); }
constexpr int32_t multiplier_for(int m) { return m; }

HALFBYTE_INLINE Dot dot(U32 codes, I32 inputs) {
  const Dot even_inputs = Dot(U32(inputs) << 8) >> 8, odd_inputs = Dot(inputs) >> 8;
  return (Dot(codes) & 0xff) * even_inputs + (Dot(codes) >> 8) * odd_inputs;
}

HALFBYTE_INLINE Dot dot(Dot sum, U32 codes, I32 inputs) {
  sum += dot(codes, inputs);
  keep_in_order(sum);
  return sum;
}

HALFBYTE_INLINE GroupSum add_scaled(GroupSum sum, Dot dot, int32_t multiplier) {
  return sum + ((I32(U32(dot) << 16) >> 16) + (I32(dot) >> 16)) * multiplier;
}

}  // namespace halfbyte::HALFBYTE_ISA
