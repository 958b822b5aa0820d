// lookup_words for eight lanes, by plain loads. The gather instruction is slower on AMD's
// processors, and far slower on those of Intel's that have the microcode against Downfall.
#pragma once

namespace halfbyte::HALFBYTE_ISA {

template <int kCount, int kLane = 0>
HALFBYTE_INLINE void lookup_eight_lanes(const uint32_t* table, const uint8_t* indices,
                                        __m256i (&found)[kCount]) {
  // Loads are what bounds this, so a lane's indices take only one.
  const uint32_t lane = load<uint32_t>(indices + 4 * kLane);
  _Pragma("GCC unroll 4") for (int i = 0; i < kCount; ++i) {
    const __m256i word = _mm256_set1_epi32(table[index_in<kCount>(lane, i)]);
    found[i] = kLane == 0 ? word : _mm256_blend_epi32(found[i], word, 1 << kLane);
    keep_in_order(found[i]);
  }
  if constexpr (kLane < 7) lookup_eight_lanes<kCount, kLane + 1>(table, indices, found);
}

}  // namespace halfbyte::HALFBYTE_ISA
