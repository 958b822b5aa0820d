// AVX2 with FMA and F16C. types.h says what each function does.
#pragma once

#include <immintrin.h>

namespace halfbyte::HALFBYTE_ISA {
constexpr int kLanes = 8;
}

#include "types.h"
#include "x86_lookup.h"

namespace halfbyte::HALFBYTE_ISA {

HALFBYTE_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

HALFBYTE_INLINE I32 widen(const uint8_t* p) { return I32(_mm256_cvtepu8_epi32(_mm_loadu_si64(p))); }
HALFBYTE_INLINE I32 widen(const int8_t* p) { return I32(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))); }
HALFBYTE_INLINE I32 widen(const uint16_t* p) {
  return I32(_mm256_cvtepu16_epi32(load<__m128i>(p)));
}
HALFBYTE_INLINE I32 widen(const int16_t* p) { return I32(_mm256_cvtepi16_epi32(load<__m128i>(p))); }
HALFBYTE_INLINE U16 widen_to_16(const int8_t* p) {
  return U16(_mm_cvtepi8_epi16(_mm_loadu_si64(p)));
}
HALFBYTE_INLINE F32 widen_half(const void* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }

HALFBYTE_INLINE U32 gather(const void* base, I32 offsets) {
  return U32(_mm256_i32gather_epi32(static_cast<const int*>(base), __m256i(offsets), 1));
}

HALFBYTE_INLINE U32 lookup(U32 table, U32 indices) {
  return U32(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

template <int kCount>
HALFBYTE_INLINE void lookup_words(const uint32_t* table, const uint8_t* indices,
                                  U32 (&found)[kCount]) {
  __m256i words[kCount] = {};
  lookup_eight_lanes(table, indices, words);
  for (int i = 0; i < kCount; ++i) found[i] = U32(words[i]);
}

using Dot = __m256i;

#ifndef HALFBYTE_VNNI

constexpr int tile_tokens(bool) { return 4; }  // 5 and 6 fit too, but are no faster on Zen 3

constexpr int dot_depth(int bits) { return depth_of_16_bit_sums(bits); }
constexpr int32_t multiplier_for(int m) { return m * 0x10001; }

HALFBYTE_INLINE Dot dot(U32 codes, I32 inputs) {
  return _mm256_maddubs_epi16(__m256i(codes), __m256i(inputs));
}

HALFBYTE_INLINE Dot dot(Dot sum, U32 codes, I32 inputs) {
  sum = _mm256_add_epi16(sum, dot(codes, inputs));
  keep_in_order(sum);
  return sum;
}

using GroupSum = I32;

HALFBYTE_INLINE GroupSum add_scaled(GroupSum sum, Dot dot, int32_t multiplier) {
  return sum + I32(_mm256_madd_epi16(dot, _mm256_set1_epi32(multiplier)));
}

#endif

}  // namespace halfbyte::HALFBYTE_ISA
