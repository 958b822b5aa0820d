// AVX-VNNI's one instruction, for processors that have only AVX2.
#pragma once

#include <immintrin.h>

// Widened to 16 bits first, the products cannot saturate.
inline __m256i emulated_dpbusd(__m256i sum, __m256i codes, __m256i inputs) {
  const __m256i even = _mm256_madd_epi16(_mm256_and_si256(codes, _mm256_set1_epi16(0xff)),
                                         _mm256_srai_epi16(_mm256_slli_epi16(inputs, 8), 8));
  const __m256i odd = _mm256_madd_epi16(_mm256_srli_epi16(codes, 8), _mm256_srai_epi16(inputs, 8));
  return _mm256_add_epi32(sum, _mm256_add_epi32(even, odd));
}

#define _mm256_dpbusd_avx_epi32 emulated_dpbusd
