// How a quantized panel's codes and factors are stored, and reading them back.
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

  static HALFBYTE_INLINE void prefetch_ahead(const uint8_t* unit) {
    HALFBYTE_UNROLL
    for (int line = 0; line < kBytes; line += kCacheLine) prefetch(unit, kPrefetchBytes + line);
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

// A run of a panel's groups, reduced to w = level * scale - offset.
struct Factors {
  static constexpr int kMostGroups = kChunkColumns / kMinGroup;
  F32 scale[kMostGroups][2], offset[kMostGroups][2];
};

enum class Rounding { kNone, kSmallTable };  // which of a matrix's tables gives the levels

__attribute__((noinline)) inline void read_factors(const PackedMatrix& matrix, int panel,
                                                   int first_group, int groups, Rounding rounding,
                                                   Factors& out) {
  const auto each = [&](FactorName name, const auto& apply) __attribute__((always_inline)) {
    const PackedFactor& factor = matrix.factors[name];
    if (!factor.values) return;
    const int32_t* entries = factor.entry_of_group + first_group;
    const int64_t panel_start = int64_t{panel} * factor.entries * kPanelRows;
    with_type(factor.type, factor.values, [&](const auto* values) __attribute__((always_inline)) {
      for (int g = 0; g < groups; ++g) {
        const auto* entry = values + panel_start + entries[g] * kPanelRows;
        for (size_t line = 0; line < sizeof *entry * kPanelRows; line += kCacheLine) {
          prefetch(entry, kPrefetchBytes / 4 + line);
        }
        apply(out.scale[g][0], out.offset[g][0], load_floats(entry));
        apply(out.scale[g][1], out.offset[g][1], load_floats(entry + kLanes));
      }
    });
  };
  each(kScale, [](F32& scale, F32& offset, F32 value) { scale = value, offset = F32{}; });
  each(kSubscale, [](F32& scale, F32&, F32 value) { scale *= value; });
  each(kOffset, [](F32&, F32& offset, F32 value) { offset = value; });
  each(kSuboffset, [](F32&, F32& offset, F32 value) { offset *= value; });
  each(kZero, [](F32& scale, F32& offset, F32 value) { offset = fma(value, scale, offset); });
  if (rounding == Rounding::kNone || matrix.levels != Levels::kTable) return;
  const F32 step = splat(matrix.table_step), zero = splat(matrix.table_zero);
  for (int g = 0; g < groups; ++g) {
    for (int h = 0; h < 2; ++h) {
      out.scale[g][h] *= step;
      out.offset[g][h] = fma(zero, out.scale[g][h], out.offset[g][h]);
    }
  }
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
