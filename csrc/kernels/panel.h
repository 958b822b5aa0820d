// How a quantized panel's codes are stored, and reading them back.
#pragma once

#include "vector_math.h"

namespace halfbyte::HALFBYTE_ISA {

constexpr int kUnitSteps = kUnitColumns / 4;
constexpr int kPrefetchBytes = 4096;  // how far ahead of the codes in use memory is asked for

// A unit's codes are one or two planes, 8, 4, 2 or 1 bits wide. A plane of width w is w pairs of
// vectors whose bytes each hold 8 / w consecutive steps.
template <int kBits>
struct Unit {
  static constexpr int kLow = kBits == 8 ? 8 : kBits >= 4 ? 4 : 2, kHigh = kBits - kLow;
  static constexpr int kBytes = kBits * 2 * kVectorBytes;

  // One code a byte, for one half of the panel's rows.
  static HALFBYTE_INLINE U32 read(const uint8_t* unit, int step, int half) {
    const U32 low = read_plane<kLow, 0>(unit, step, half);
    if constexpr (kHigh == 0)
      return low;
    else
      return low | read_plane<kHigh, kLow>(unit, step, half);
  }

  static HALFBYTE_INLINE void write(uint8_t* unit, int half, const U32 (&steps)[kUnitSteps]) {
    write_plane<kLow, 0>(unit, half, steps);
    if constexpr (kHigh > 0) write_plane<kHigh, kLow>(unit, half, steps);
  }

  static HALFBYTE_INLINE void prefetch_ahead(const uint8_t* unit, int64_t ahead = kPrefetchBytes) {
    HALFBYTE_UNROLL
    for (int line = 0; line < kBytes; line += kCacheLine) prefetch(unit, ahead + line);
  }

 private:
  static constexpr uint32_t mask(int width) { return ((1u << width) - 1) * 0x01010101; }

  template <int kWidth, int kFirstBit>
  static HALFBYTE_INLINE U32 read_plane(const uint8_t* unit, int step, int half) {
    const int pair = kFirstBit + step * kWidth / 8, shift = step * kWidth % 8 - kFirstBit;
    const U32 bytes = load<U32>(unit + (2 * pair + half) * kVectorBytes);
    return (shift >= 0 ? bytes >> shift : bytes << -shift) & mask(kWidth) << kFirstBit;
  }

  template <int kWidth, int kFirstBit>
  static HALFBYTE_INLINE void write_plane(uint8_t* unit, int half, const U32 (&steps)[kUnitSteps]) {
    U32 pairs[kWidth] = {};
    HALFBYTE_UNROLL for (int step = 0; step < kUnitSteps; ++step) {
      pairs[step * kWidth / 8] |= (steps[step] >> kFirstBit & mask(kWidth)) << step * kWidth % 8;
    }
    HALFBYTE_UNROLL for (int pair = 0; pair < kWidth; ++pair) {
      store(unit + (2 * (kFirstBit + pair) + half) * kVectorBytes, pairs[pair]);
    }
  }
};

// Calls body(Constant<bits>).
template <class Body>
HALFBYTE_INLINE void with_bits(int bits, const Body& body) {
  with_constant<8>(bits, [&](auto constant) {
    if constexpr (constant.value != 1 && constant.value != 7) body(constant);
  });
}

// Copies `count` stored columns' inputs, starting at `first`, with zeros for padding.
HALFBYTE_INLINE void gather_inputs(const PackedMatrix& matrix, const float* x, int first, int count,
                                   float* out) {
  if (matrix.input_index) {
    const int32_t* index = matrix.input_index + first;
    for (int i = 0; i < count; ++i) out[i] = index[i] < 0 ? 0 : x[index[i]];
    return;
  }
  for (int i = 0; i < count; i += kLanes) {
    store(out + i, load_some(x + min(first + i, matrix.inputs), matrix.inputs - first - i));
  }
}

}  // namespace halfbyte::HALFBYTE_ISA
