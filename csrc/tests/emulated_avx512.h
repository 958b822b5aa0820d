// AVX-512's intrinsics through SIMDe, so that any machine can run the kernels that use them.
#pragma once

#define HALFBYTE_SIMDE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

// SIMDe 0.7 gives this alias four arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// SIMDe 0.7 lacks these.
#undef _mm512_cvtph_ps
#undef _mm512_i32gather_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi16_epi32
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_i32gather_epi32 emulated_gather
#define _mm512_cvtepu8_epi32 emulated_widen<uint8_t>
#define _mm512_cvtepi8_epi32 emulated_widen<int8_t>
#define _mm512_cvtepu16_epi32 emulated_widen<uint16_t>
#define _mm512_cvtepi16_epi32 emulated_widen<int16_t>

template <class Element, class Vector>
Element emulated_lane(const Vector& vector, int lane) {
  Element element;
  __builtin_memcpy(&element, reinterpret_cast<const char*>(&vector) + lane * sizeof element,
                   sizeof element);
  return element;
}

template <class Small, class Vector>
__attribute__((noinline)) __m512i emulated_widen(Vector small) {
  int32_t lanes[16];
  for (int i = 0; i < 16; ++i) lanes[i] = emulated_lane<Small>(small, i);
  return _mm512_loadu_si512(lanes);
}

__attribute__((noinline)) inline __m512 emulated_cvtph_ps(__m256i halves) {
  float lanes[16];
  for (int i = 0; i < 2; ++i)
    _mm256_storeu_ps(lanes + 8 * i, _mm256_cvtph_ps(emulated_lane<__m128i>(halves, i)));
  return _mm512_loadu_ps(lanes);
}

__attribute__((noinline)) inline __m512i emulated_gather(__m512i offsets, const void* base,
                                                         int scale) {
  int32_t lanes[16];
  for (int i = 0; i < 16; ++i) {
    __builtin_memcpy(
        lanes + i, static_cast<const char*>(base) + scale * emulated_lane<int32_t>(offsets, i), 4);
  }
  return _mm512_loadu_si512(lanes);
}
