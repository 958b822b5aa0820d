// Reads the factors of the common schemes to the same bits as read_factors, in a third of the time.
// That counts where a matrix has few tokens, as an expert has in most steps.
#pragma once

#include "codebook.h"

namespace halfbyte::HALFBYTE_ISA {

constexpr int kFactorChunksAhead = 4;

// Asks for a panel's first factors, which the readers take to have been asked for.
inline void prefetch_factors(const PackedMatrix& matrix, int panel) {
  const int chunks = ceil_div(matrix.columns, kChunkColumns);
  for (const PackedFactor& factor : matrix.factors) {
    const int64_t bytes = int64_t{factor.entries} * kPanelRows * size_of(factor.type);
    for (int64_t line = 0; line * chunks < kFactorChunksAhead * bytes; line += kCacheLine)
      prefetch(factor.values, panel * bytes + line);
  }
}

// The next `count` entries of a panel's factor, whose type is known. A whole chunk has
// `chunk_count`.
template <class Value>
struct Entries {
  HALFBYTE_INLINE Entries(const PackedFactor& factor, int panel, int first, int count,
                          int chunk_count)
      : values(reinterpret_cast<const Value*>(factor.values) +
               (int64_t{panel} * factor.entries + first) * kPanelRows) {
    constexpr int kBytes = sizeof(Value) * kPanelRows;
    for (int line = 0; line < count * kBytes; line += kCacheLine)
      prefetch(values, kFactorChunksAhead * chunk_count * kBytes + line);
  }

  HALFBYTE_INLINE F32 read(int entry, int half) const {
    return load_floats(values + entry * kPanelRows + half * kLanes);
  }

  const Value* values;
};

// One chunk of a panel. A factor has an entry for each of its groups, for all of it, or for a row.
struct ChunkFactors {
  const PackedMatrix& matrix;
  int panel, first_group, groups;

  template <class Value>
  HALFBYTE_INLINE Entries<Value> by_group(FactorName name) const {
    return {matrix.factors[name], panel, first_group, groups,
            kChunkColumns >> __builtin_ctz(matrix.group)};
  }

  template <class Value>
  HALFBYTE_INLINE PanelRow at(FactorName name, int entry) const {
    const Entries<Value> entries(matrix.factors[name], panel, entry, 1, 1);
    return {entries.read(0, 0), entries.read(0, 1)};
  }

  HALFBYTE_INLINE PanelRow of_chunk(FactorName name) const {
    return at<Float16>(name, first_group * matrix.group / kChunkColumns);
  }

  template <class Body>
  HALFBYTE_INLINE void each(const Body& body) const {
    _Pragma("GCC unroll 2") for (int g = 0; g < groups; ++g) body(g, 0), body(g, 1);
  }
};

// Q4_0, Q5_0, Q8_0, and int8 made on load.
template <class Scale>
HALFBYTE_INLINE void read_scales(const ChunkFactors& chunk, Factors& out) {
  const PanelRow zeros = chunk.at<float>(kZero, 0);
  const auto scales = chunk.by_group<Scale>(kScale);
  chunk.each([&](int g, int h) {
    const F32 scale = scales.read(g, h);
    out.scale[g][h] = scale, out.offset[g][h] = zeros.halves[h] * scale;
  });
}

// Q4_1, Q5_1, and int4 made on load.
HALFBYTE_INLINE void read_scales_and_offsets(const ChunkFactors& chunk, Factors& out) {
  const auto scales = chunk.by_group<Float16>(kScale), offsets = chunk.by_group<Float16>(kOffset);
  chunk.each([&](int g, int h) {
    out.scale[g][h] = scales.read(g, h), out.offset[g][h] = offsets.read(g, h);
  });
}

// Q3_K and Q6_K.
HALFBYTE_INLINE void read_subscales(const ChunkFactors& chunk, Factors& out) {
  const PanelRow scales = chunk.of_chunk(kScale), zeros = chunk.at<float>(kZero, 0);
  const auto subscales = chunk.by_group<int8_t>(kSubscale);
  chunk.each([&](int g, int h) {
    const F32 scale = scales.halves[h] * subscales.read(g, h);
    out.scale[g][h] = scale, out.offset[g][h] = zeros.halves[h] * scale;
  });
}

// Q2_K, Q4_K and Q5_K.
HALFBYTE_INLINE void read_subscales_and_suboffsets(const ChunkFactors& chunk, Factors& out) {
  const PanelRow scales = chunk.of_chunk(kScale), offsets = chunk.of_chunk(kOffset);
  const auto subscales = chunk.by_group<uint8_t>(kSubscale),
             suboffsets = chunk.by_group<uint8_t>(kSuboffset);
  chunk.each([&](int g, int h) {
    out.scale[g][h] = scales.halves[h] * subscales.read(g, h);
    out.offset[g][h] = offsets.halves[h] * suboffsets.read(g, h);
  });
}

// The IQ types that have a codebook: a scale for each chunk, and a subscale of 4 bits a group.
template <int kGroup>
void read_iq_factors(const PackedMatrix& matrix, int panel, int first_group, int groups,
                     Rounding rounding, Factors& out) {
  constexpr int kGroups = kChunkColumns / kGroup;
  if (groups < kGroups || rounding != Rounding::kSmallTable)
    return read_nibble_factors(matrix, panel, first_group, groups, rounding, out);
  const PanelRow scales = ChunkFactors{matrix, panel, first_group, groups}.of_chunk(kScale);
  const Record record(matrix, panel, first_group / kGroups);
  const uint32_t mask = subscale_mask(matrix.codebook);
  const float zero = matrix.table_zero;
  HALFBYTE_UNROLL for (int h = 0; h < 2; ++h) {
    const F32 scale = scales.halves[h] * matrix.table_step;
    U32 word{};
    HALFBYTE_UNROLL for (int g = 0; g < kGroups; ++g) {
      word = g % 8 ? word >> 4 : record.read(g / 8, h);
      const F32 product = times_subscale(scale, word & mask);
      out.scale[g][h] = product, out.offset[g][h] = product * zero;
    }
  }
}

// MXFP4.
inline void read_powers_of_two(const PackedMatrix& matrix, int panel, int first_group, int groups,
                               Rounding rounding, Factors& out) {
  if (rounding != Rounding::kSmallTable)
    return read_factors(matrix, panel, first_group, groups, rounding, out);
  const ChunkFactors chunk{matrix, panel, first_group, groups};
  const auto scales = chunk.by_group<PowerOfTwo>(kScale);
  const float step = matrix.table_step, zero = matrix.table_zero;
  chunk.each([&](int g, int h) {
    const F32 scale = scales.read(g, h) * step;
    out.scale[g][h] = scale, out.offset[g][h] = scale * zero;
  });
}

using FactorReader = decltype(&read_factors);

template <void kRead(const ChunkFactors&, Factors&)>
void read_scheme(const PackedMatrix& matrix, int panel, int first_group, int groups, Rounding,
                 Factors& out) {
  kRead({matrix, panel, first_group, groups}, out);
}

// Returns the quickest function that reads a matrix's factors, a chunk at a time.
inline FactorReader factor_reader(const PackedMatrix& matrix) {
  const auto& [scale, subscale, zero, offset, suboffset] = matrix.factors;
  const auto is = [&](const PackedFactor& factor, Type type, int span) {
    return factor.type == type && factor.span == span && factor.entries * span >= matrix.columns;
  };
  const int group = matrix.group;
  const bool plain = is(scale, Type::kFloat16, group) && !subscale.values;
  const bool nested = is(scale, Type::kFloat16, kChunkColumns);
  if (matrix.codebook.has_subscales) {
    if (!nested || group > 32) return read_nibble_factors;
    return group == 16 ? read_iq_factors<16> : read_iq_factors<32>;
  }
  if (matrix.levels == Levels::kTable && is(scale, Type::kPowerOfTwo, group) && !subscale.values &&
      !zero.values && !offset.values)
    return read_powers_of_two;
  if (matrix.levels != Levels::kUniform) return read_factors;
  if (zero.entries == 1 && zero.type == Type::kFloat32 && !offset.values) {
    if (plain) return read_scheme<read_scales<Float16>>;
    if (is(scale, Type::kFloat32, group) && !subscale.values)
      return read_scheme<read_scales<float>>;
    if (nested && is(subscale, Type::kInt8, group)) return read_scheme<read_subscales>;
  } else if (!zero.values) {
    if (plain && is(offset, Type::kFloat16, group) && !suboffset.values)
      return read_scheme<read_scales_and_offsets>;
    if (nested && is(subscale, Type::kUInt8, group) && is(offset, Type::kFloat16, kChunkColumns) &&
        is(suboffset, Type::kUInt8, group))
      return read_scheme<read_subscales_and_suboffsets>;
  }
  return read_factors;
}

}  // namespace halfbyte::HALFBYTE_ISA
