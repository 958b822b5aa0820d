// AVX-512 (F, BW, DQ, VL). types.h says what each function does.
#pragma once

#ifndef HALFBYTE_SIMDE
// GCC 12 warns about the undefined vectors that its own intrinsics start from.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace halfbyte::HALFBYTE_ISA {
constexpr int kLanes = 16;
}

#include "types.h"
#include "x86_lookup.h"

namespace halfbyte::HALFBYTE_ISA {

HALFBYTE_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

HALFBYTE_INLINE I32 widen(const uint8_t* p) { return I32(_mm512_cvtepu8_epi32(load<__m128i>(p))); }
HALFBYTE_INLINE I32 widen(const int8_t* p) { return I32(_mm512_cvtepi8_epi32(load<__m128i>(p))); }
HALFBYTE_INLINE I32 widen(const uint16_t* p) {
  return I32(_mm512_cvtepu16_epi32(load<__m256i>(p)));
}
HALFBYTE_INLINE I32 widen(const int16_t* p) { return I32(_mm512_cvtepi16_epi32(load<__m256i>(p))); }
HALFBYTE_INLINE U16 widen_to_16(const int8_t* p) {
  return U16(_mm256_cvtepi8_epi16(load<__m128i>(p)));
}
HALFBYTE_INLINE F32 widen_half(const void* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }

HALFBYTE_INLINE U32 gather(const void* base, I32 offsets) {
  return U32(_mm512_i32gather_epi32(__m512i(offsets), base, 1));
}

HALFBYTE_INLINE U32 lookup(U32 table, U32 indices) {
  return U32(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

template <int kCount>
HALFBYTE_INLINE void lookup_words(const uint32_t* table, const uint8_t* indices,
                                  U32 (&found)[kCount]) {
  __m256i low[kCount] = {}, high[kCount] = {};
  lookup_eight_lanes(table, indices, low), lookup_eight_lanes(table, indices + 32, high);
  for (int i = 0; i < kCount; ++i)
    found[i] = U32(_mm512_inserti64x4(_mm512_castsi256_si512(low[i]), high[i], 1));
}

using Dot = __m512i;

#ifndef HALFBYTE_VNNI

constexpr int tile_tokens(bool) { return 4; }

constexpr int dot_depth(int bits) { return depth_of_16_bit_sums(bits); }
constexpr int32_t multiplier_for(int m) { return m * 0x10001; }

HALFBYTE_INLINE Dot dot(U32 codes, I32 inputs) {
  return _mm512_maddubs_epi16(__m512i(codes), __m512i(inputs));
}

HALFBYTE_INLINE Dot dot(Dot sum, U32 codes, I32 inputs) {
  sum = _mm512_add_epi16(sum, dot(codes, inputs));
  keep_in_order(sum);
  return sum;
}

using GroupSum = I32;

HALFBYTE_INLINE GroupSum add_scaled(GroupSum sum, Dot dot, int32_t multiplier) {
  return sum + I32(_mm512_madd_epi16(dot, _mm512_set1_epi32(multiplier)));
}

#endif

}  // namespace halfbyte::HALFBYTE_ISA
