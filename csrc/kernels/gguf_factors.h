// Reads the factors of GGUF's common types, to the same bits as read_factors, in a third of the
// time. That counts where a matrix has few tokens, as an expert has in most steps.
#pragma once

#include "codebook.h"

namespace halfbyte::HALFBYTE_ISA {

constexpr int kFactorChunksAhead = 4;

// Asks for the start of a panel and its factors. The kernels prefetch only further ahead, and
// without this would begin each small matrix by waiting for one line after another.
HALFBYTE_INLINE void prefetch_start(const PackedMatrix& matrix, int panel) {
  const int chunks = ceil_div(matrix.columns, kChunkColumns);
  for (const PackedFactor& factor : matrix.factors) {
    const int64_t bytes = int64_t{factor.entries} * kPanelRows * size_of(factor.type);
    for (int line = 0; line * chunks < kFactorChunksAhead * bytes; line += kCacheLine)
      prefetch(factor.values, panel * bytes + line);
  }
  for (int line = 0; line < kPrefetchBytes; line += kCacheLine)
    prefetch(matrix.data, panel * matrix.panel_bytes + line);
}

// The next `count` entries of a panel's factor, whose type is known.
template <class Value>
struct Entries {
  HALFBYTE_INLINE Entries(const PackedFactor& factor, int panel, int first, int count)
      : values(reinterpret_cast<const Value*>(factor.values) +
               (int64_t{panel} * factor.entries + first) * kPanelRows) {
    const int bytes = sizeof(Value) * kPanelRows * count;
    for (int line = 0; line < bytes; line += kCacheLine)
      prefetch(values, kFactorChunksAhead * bytes + line);
  }

  HALFBYTE_INLINE F32 read(int entry, int half) const {
    return load_floats(values + entry * kPanelRows + half * kLanes);
  }

  const Value* values;
};

enum class Scheme {
  kScales,     // Q4_0, Q5_0, Q8_0: a scale for each group, and one zero
  kSubscales,  // Q3_K, Q6_K: a scale for each chunk, a subscale for each group, and one zero
  kOffsets     // Q2_K, Q4_K, Q5_K: such scales and subscales, and offsets and suboffsets like them
};

template <Scheme kScheme, int kGroup>
void read_gguf_factors(const PackedMatrix& matrix, int panel, int first_group, int groups,
                       Rounding rounding, Factors& out) {
  constexpr int kGroups = kChunkColumns / kGroup;
  if (groups < kGroups) return read_factors(matrix, panel, first_group, groups, rounding, out);
  const auto& [scale, subscale, zero, offset, suboffset] = matrix.factors;
  const auto of_chunk = [&](const PackedFactor& factor) __attribute__((always_inline)) {
    const Entries<Float16> entries(factor, panel, first_group / kGroups, 1);
    return PanelRow{entries.read(0, 0), entries.read(0, 1)};
  };
  const auto each = [](const auto& body) __attribute__((always_inline)) {
    HALFBYTE_UNROLL for (int g = 0; g < kGroups; ++g) body(g, 0), body(g, 1);
  };
  if constexpr (kScheme == Scheme::kOffsets) {
    const PanelRow scales = of_chunk(scale), offsets = of_chunk(offset);
    const Entries<uint8_t> subscales(subscale, panel, first_group, kGroups),
        suboffsets(suboffset, panel, first_group, kGroups);
    each([&](int g, int h) {
      out.scale[g][h] = scales.halves[h] * subscales.read(g, h);
      out.offset[g][h] = offsets.halves[h] * suboffsets.read(g, h);
    });
  } else {
    const Entries<float> first_zeros(zero, panel, 0, 1);
    const F32 zeros[2] = {first_zeros.read(0, 0), first_zeros.read(0, 1)};
    const auto put = [&](int g, int h, F32 value) {
      out.scale[g][h] = value, out.offset[g][h] = zeros[h] * value;
    };
    if constexpr (kScheme == Scheme::kScales) {
      const Entries<Float16> scales(scale, panel, first_group, kGroups);
      each([&](int g, int h) { put(g, h, scales.read(g, h)); });
    } else {
      const PanelRow scales = of_chunk(scale);
      const Entries<int8_t> subscales(subscale, panel, first_group, kGroups);
      each([&](int g, int h) { put(g, h, scales.halves[h] * subscales.read(g, h)); });
    }
  }
}

using FactorReader = decltype(&read_factors);

// Returns the quickest function that reads a matrix's factors, a chunk at a time.
inline FactorReader factor_reader(const PackedMatrix& matrix) {
  if (matrix.codebook.has_subscales) return read_nibble_factors;
  if (matrix.levels != Levels::kUniform) return read_factors;
  const auto& [scale, subscale, zero, offset, suboffset] = matrix.factors;
  const int group = matrix.group;
  const auto is = [&](const PackedFactor& factor, Type type, int span) {
    return factor.values && factor.type == type && factor.span == span &&
           factor.entries * span >= matrix.columns;
  };
  const bool nested = is(scale, Type::kFloat16, kChunkColumns);
  if (nested && is(subscale, Type::kUInt8, group) && is(offset, Type::kFloat16, kChunkColumns) &&
      is(suboffset, Type::kUInt8, group) && !zero.values) {
    if (group == 16) return read_gguf_factors<Scheme::kOffsets, 16>;
    if (group == 32) return read_gguf_factors<Scheme::kOffsets, 32>;
  }
  if (zero.entries != 1 || zero.type != Type::kFloat32 || offset.values) return read_factors;
  if (group == 16 && nested && is(subscale, Type::kInt8, group))
    return read_gguf_factors<Scheme::kSubscales, 16>;
  if (group == 32 && is(scale, Type::kFloat16, group) && !subscale.values)
    return read_gguf_factors<Scheme::kScales, 32>;
  return read_factors;
}

}  // namespace halfbyte::HALFBYTE_ISA
