// Reads the factors of a quantized panel.
#pragma once

#include "panel.h"

namespace halfbyte::HALFBYTE_ISA {

// A run of a panel's groups, reduced to w = level * scale - offset.
struct Factors {
  static constexpr int kMostGroups = kChunkColumns / kMinGroup;
  F32 scale[kMostGroups][2], offset[kMostGroups][2];
  bool needs_offsets;  // in an integer product, unless its dot products start from the zero
};

enum class Rounding { kNone, kSmallTable };  // which of a matrix's tables gives the levels

// One factor of one panel, over a run of groups.
struct FactorRun {
  const PackedFactor& factor;
  int panel, first_group, groups;

  explicit operator bool() const { return factor.values; }

  bool is_constant() const {
    const int32_t* entries = factor.entry_of_group;
    return factor.values && entries[first_group] == entries[first_group + groups - 1];
  }

  // Calls apply(group, half, values) for the run's first `count` groups.
  template <class Apply>
  HALFBYTE_INLINE void each(int count, const Apply& apply) const {
    const int32_t* entries = factor.entry_of_group + first_group;
    const int64_t panel_start = int64_t{panel} * factor.entries * kPanelRows;
    with_type(factor.type, factor.values, [&](const auto* values) __attribute__((always_inline)) {
      for (int g = 0; g < count; ++g) {
        const auto* entry = values + panel_start + entries[g] * kPanelRows;
        for (size_t line = 0; line < sizeof *entry * kPanelRows; line += kCacheLine) {
          prefetch(entry, kPrefetchBytes / 4 + line);
        }
        const F32 low = load_floats(entry), high = load_floats(entry + kLanes);
        apply(g, 0, low), apply(g, 1, high);
      }
    });
  }

  // Returns the first group's values if `wanted`, and else `otherwise` for every row.
  HALFBYTE_INLINE PanelRow first_or(bool wanted, float otherwise) const {
    PanelRow row{splat(otherwise), splat(otherwise)};
    if (wanted) each(1, [&](int, int h, F32 value) { row.halves[h] = value; });
    return row;
  }
};

// With few tokens this costs as much as the product, so a factor that is constant over the run
// stays in registers. GGUF's types then take one pass for scales, and at most one for offsets.
__attribute__((noinline)) inline void read_factors(const PackedMatrix& matrix, int panel,
                                                   int first_group, int groups, Rounding rounding,
                                                   Factors& out) {
  const auto run = [&](FactorName name) {
    return FactorRun{matrix.factors[name], panel, first_group, groups};
  };
  const FactorRun scale = run(kScale), subscale = run(kSubscale), zero = run(kZero),
                  offset = run(kOffset), suboffset = run(kSuboffset);

  const bool scale_varies = subscale && !scale.is_constant();
  const bool zero_is_held = zero.is_constant() && !scale_varies && !offset;
  const PanelRow scales = scale.first_or(subscale && !scale_varies, 1),
                 zeros = zero.first_or(zero_is_held, 0);
  (subscale ? subscale : scale).each(groups, [&](int g, int h, F32 value) {
    const F32 product = scales.halves[h] * value;
    out.scale[g][h] = product, out.offset[g][h] = zeros.halves[h] * product;
  });
  if (scale_varies) scale.each(groups, [&](int g, int h, F32 value) { out.scale[g][h] *= value; });

  if (offset) {
    const bool offset_varies = suboffset && !offset.is_constant();
    const PanelRow offsets = offset.first_or(suboffset && !offset_varies, 1);
    (suboffset ? suboffset : offset).each(groups, [&](int g, int h, F32 value) {
      out.offset[g][h] = offsets.halves[h] * value;
    });
    if (offset_varies)
      offset.each(groups, [&](int g, int h, F32 value) { out.offset[g][h] *= value; });
  }
  if (zero && !zero_is_held) {
    zero.each(groups, [&](int g, int h, F32 value) {
      out.offset[g][h] = fma(value, out.scale[g][h], out.offset[g][h]);
    });
  }
  if (rounding == Rounding::kNone || matrix.levels != Levels::kTable) return;
  const F32 step = splat(matrix.table_step), table_zero = splat(matrix.table_zero);
  for (int g = 0; g < groups; ++g) {
    for (int h = 0; h < 2; ++h) {
      out.scale[g][h] *= step;
      out.offset[g][h] = fma(table_zero, out.scale[g][h], out.offset[g][h]);
    }
  }
}

}  // namespace halfbyte::HALFBYTE_ISA
