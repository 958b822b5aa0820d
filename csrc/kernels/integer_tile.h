// The micro-kernel of integer products: one chunk of a panel times a few tokens.
//
// A block's dot product is an exact integer, and every token goes through the same operations
// after it, so a token's result is the same bits in a tile of any size.
#pragma once

#include "factors.h"

namespace halfbyte::HALFBYTE_ISA {

constexpr int kChunkUnits = kChunkColumns / kUnitColumns;

// How a dot product takes codes of some width: whole, or as two nibbles if they are too wide.
template <int kPartCount, int kDotDepth>
struct Operand {
  static constexpr int kParts = kPartCount, kDepth = kDotDepth;
};

template <int kCodeBits>
using OperandOf =
    Operand<dot_depth(kCodeBits) ? 1 : 2, dot_depth(dot_depth(kCodeBits) ? kCodeBits : 4)>;

struct UnpackedChunk {
  U32 codes[kChunkUnits][2][kUnitSteps][2];  // [unit][part][step][half]
};

// Two sources of a chunk's codes. The first tile unpacks them from the matrix, and keeps them...
template <int kBits, bool kTable, bool kKeep>
struct FromMatrix {
  using Shape = OperandOf<kTable ? kSmallTableBits : kBits>;
  const uint8_t* data;
  U32 table;
  UnpackedChunk* kept;
  int64_t ahead = kPrefetchBytes;

  HALFBYTE_INLINE void begin(int unit) const {
    Unit<kBits>::prefetch_ahead(data + unit * Unit<kBits>::kBytes, kKeep ? ahead : kPrefetchBytes);
  }

  HALFBYTE_INLINE U32 read(int unit, int part, int step, int half) const {
    U32 codes = Unit<kBits>::read(data + unit * Unit<kBits>::kBytes, step, half);
    if constexpr (kTable) codes = lookup(table, codes);
    if constexpr (Shape::kParts == 2) codes = codes >> 4 * part & 0x0f0f0f0f;
    if constexpr (kKeep) kept->codes[unit][part][step][half] = codes;
    return codes;
  }
};

// ...for the tiles after it.
template <class KeptShape>
struct FromKept {
  using Shape = KeptShape;
  const UnpackedChunk* kept;

  HALFBYTE_INLINE void begin(int) const {}

  HALFBYTE_INLINE U32 read(int unit, int part, int step, int half) const {
    return kept->codes[unit][part][step][half];
  }
};

#define HALFBYTE_EACH_SUM(t, h) \
  HALFBYTE_UNROLL for (int t = 0; t < kTokens; ++t) HALFBYTE_UNROLL for (int h = 0; h < 2; ++h)

// Adds kSteps of a unit to `sums`. Each run that is widened is one block of the inputs.
template <int kTokens, int kSteps, bool kStarts, class Source>
HALFBYTE_INLINE void add_block(const Source& source, const QuantizedChunk* inputs, int unit,
                               int first_step, GroupSum (&sums)[kTokens][2]) {
  constexpr int kDepth = min(Source::Shape::kDepth, kSteps);
  HALFBYTE_UNROLL for (int part = 0; part < Source::Shape::kParts; ++part) {
    HALFBYTE_UNROLL for (int run = 0; run < kSteps; run += kDepth) {
      const int block = unit * (kUnitSteps / kDepth) + (first_step + run) / kDepth;
      Dot dots[kTokens][2];
      if constexpr (kStarts) {
        HALFBYTE_EACH_SUM(t, h) dots[t][h] = Dot(splat(inputs[t].starts[block]));
      }
      HALFBYTE_UNROLL for (int i = 0; i < kDepth; ++i) {
        const int step = first_step + run + i;
        const U32 codes[2] = {source.read(unit, part, step, 0), source.read(unit, part, step, 1)};
        HALFBYTE_EACH_SUM(t, h) {
          const I32 four = splat(load<int32_t>(inputs[t].values + unit * kUnitColumns + 4 * step));
          dots[t][h] = i == 0 && !kStarts ? dot(codes[h], four) : dot(dots[t][h], codes[h], four);
        }
      }
      HALFBYTE_EACH_SUM(t, h) {
        sums[t][h] = add_scaled(sums[t][h], dots[t][h], inputs[t].multipliers[block] << 4 * part);
        keep_in_order(sums[t][h]);
      }
    }
  }
}

HALFBYTE_INLINE void add_totals(const F32 (&totals)[2], float input_scale, PanelRow& out) {
  HALFBYTE_UNROLL for (int h = 0; h < 2; ++h) {
    out.halves[h] = fma(totals[h], splat(input_scale), out.halves[h]);
  }
}

// Adds group g of each token's product to its totals.
template <int kTokens>
HALFBYTE_INLINE void add_group(const GroupSum (&sums)[kTokens][2], const QuantizedChunk* inputs,
                               const Factors& factors, int g, F32 (&totals)[kTokens][2]) {
  HALFBYTE_EACH_SUM(t, h) {
    totals[t][h] = fma(to_float(sums[t][h]), factors.scale[g][h], totals[t][h]);
  }
  if (kDotsHaveStarts && !factors.needs_offsets) return;
  HALFBYTE_EACH_SUM(t, h) {
    totals[t][h] = fma(splat(inputs[t].group_sums[g]), factors.offset[g][h], totals[t][h]);
  }
}

enum class Grouping { kHalfUnit, kUnit, kManyUnits };

// One chunk of a panel times kTokens tokens.
template <int kTokens, Grouping kGrouping, class Source>
__attribute__((noinline)) void add_tile(const Source source, const Factors& factors, int units,
                                        int group_units, const QuantizedChunk* inputs,
                                        PanelRow* out) {
  F32 totals[kTokens][2] = {};
  constexpr bool kStarts = kDotsHaveStarts && kGrouping != Grouping::kManyUnits;
  for (int unit = 0, g = 0; unit < units;) {
    if constexpr (kGrouping == Grouping::kHalfUnit) {
      source.begin(unit);
      HALFBYTE_UNROLL for (int step = 0; step < kUnitSteps; step += kUnitSteps / 2) {
        GroupSum sums[kTokens][2] = {};
        add_block<kTokens, kUnitSteps / 2, kStarts>(source, inputs, unit, step, sums);
        add_group(sums, inputs, factors, g++, totals);
      }
      ++unit;
    } else {
      GroupSum sums[kTokens][2] = {};
      const int end = unit + (kGrouping == Grouping::kUnit ? 1 : group_units);
      do {
        source.begin(unit);
        add_block<kTokens, kUnitSteps, kStarts>(source, inputs, unit, 0, sums);
      } while (++unit < end);
      add_group(sums, inputs, factors, g++, totals);
    }
  }
  HALFBYTE_UNROLL for (int t = 0; t < kTokens; ++t) add_totals(totals[t], inputs[t].scale, out[t]);
}

#undef HALFBYTE_EACH_SUM

}  // namespace halfbyte::HALFBYTE_ISA
