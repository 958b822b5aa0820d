// Looks up eight words with plain loads. The gather instruction is slower on AMD's processors, and
// far slower on those of Intel's that have the Downfall microcode.
#pragma once

namespace halfbyte::HALFBYTE_ISA {

template <class Index>
HALFBYTE_INLINE __m256i lookup_eight_words(const uint32_t* table, const Index* indices) {
  const auto at = [&](int lane) { return _mm256_set1_epi32(table[index_of_lane(indices, lane)]); };
  const auto two = [&](int lane) { return _mm256_blend_epi32(at(lane), at(lane + 1), 0xaa); };
  const auto four = [&](int lane) { return _mm256_blend_epi32(two(lane), two(lane + 2), 0xcc); };
  return _mm256_blend_epi32(four(0), four(4), 0xf0);
}

}  // namespace halfbyte::HALFBYTE_ISA
