// Dot products into 32 bits, for an instruction set that has defined dot(sum, codes, inputs).
#pragma once

namespace halfbyte::HALFBYTE_ISA {

// Ten sums in flight cover the instruction's latency on two ports. With 32 registers, sixteen also
// cover the scaling that follows each block, unless long groups need as many again for their sums.
constexpr int tile_tokens(bool long_groups) { return kLanes < 16 ? 5 : long_groups ? 6 : 8; }

constexpr int dot_depth(int) { return 8; }

HALFBYTE_INLINE Dot dot(U32 codes, I32 inputs) { return dot(Dot{}, codes, inputs); }

// Blocks are scaled as floats, since a 32-bit integer multiplication takes two operations.
using GroupSum = F32;

constexpr int32_t multiplier_for(int m) { return __builtin_bit_cast(int32_t, float(m)); }

HALFBYTE_INLINE GroupSum add_scaled(GroupSum sum, Dot dot, int32_t multiplier) {
  return fma(__builtin_convertvector(I32(dot), F32), F32(multiplier + I32{}), sum);
}

}  // namespace halfbyte::HALFBYTE_ISA
