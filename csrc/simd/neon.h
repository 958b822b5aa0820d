// Arm NEON with the dot product extension. types.h says what each function does.
#pragma once

#include <arm_neon.h>

namespace halfbyte::HALFBYTE_ISA {
constexpr int kLanes = 4;
}

#include "types.h"

namespace halfbyte::HALFBYTE_ISA {

HALFBYTE_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

HALFBYTE_INLINE I32 widen(const uint8_t* p) {
  return I32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(p))))));
}

HALFBYTE_INLINE U16 widen_to_16(const int8_t* p) {
  return U16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(p)))));
}

HALFBYTE_INLINE I32 widen(const int8_t* p) { return vmovl_s16(int16x4_t(widen_to_16(p))); }

HALFBYTE_INLINE I32 widen(const uint16_t* p) { return I32(vmovl_u16(load<uint16x4_t>(p))); }
HALFBYTE_INLINE I32 widen(const int16_t* p) { return vmovl_s16(load<int16x4_t>(p)); }
HALFBYTE_INLINE F32 widen_half(const void* p) { return vcvt_f32_f16(load<float16x4_t>(p)); }

HALFBYTE_INLINE U32 gather(const void* base, I32 offsets) {
  const auto at = [&](int i) {
    return load<uint32_t>(static_cast<const char*>(base) + offsets[i]);
  };
  return U32{at(0), at(1), at(2), at(3)};
}

HALFBYTE_INLINE U32 lookup(U32 table, U32 indices) {
  return U32(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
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

using Dot = I32;
using GroupSum = I32;

constexpr int tile_tokens(bool) { return 4; }

constexpr int dot_depth(int bits) { return bits > 7 ? 0 : 8; }  // sdot takes codes as signed
constexpr int32_t multiplier_for(int m) { return m; }

HALFBYTE_INLINE Dot dot(Dot sum, U32 codes, I32 inputs) {
  return vdotq_s32(sum, int8x16_t(codes), int8x16_t(inputs));
}

HALFBYTE_INLINE Dot dot(U32 codes, I32 inputs) { return dot(Dot{}, codes, inputs); }

HALFBYTE_INLINE GroupSum add_scaled(GroupSum sum, Dot dot, int32_t multiplier) {
  return sum + dot * multiplier;
}

}  // namespace halfbyte::HALFBYTE_ISA
