// AVX-512 with VNNI.
#pragma once

#define HALFBYTE_VNNI
#include "avx512.h"

namespace halfbyte::HALFBYTE_ISA {

HALFBYTE_INLINE Dot dot(Dot sum, U32 codes, I32 inputs) {
  return _mm512_dpbusd_epi32(sum, __m512i(codes), __m512i(inputs));
}

}  // namespace halfbyte::HALFBYTE_ISA

#include "vnni.h"
