// AVX2 with AVX-VNNI.
#pragma once

#define HALFBYTE_VNNI
#include "avx2.h"

namespace halfbyte::HALFBYTE_ISA {

HALFBYTE_INLINE Dot dot(Dot sum, U32 codes, I32 inputs) {
  return _mm256_dpbusd_avx_epi32(sum, __m256i(codes), __m256i(inputs));
}

}  // namespace halfbyte::HALFBYTE_ISA

#include "vnni.h"
