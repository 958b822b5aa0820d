// The integer micro-kernel for 16 tokens on AMX. The tile unit computes the same dot products of
// blocks as VNNI, and vectors scale them in the same way, so the two give the same bits.
#pragma once

#include "integer_tile.h"

namespace halfbyte::HALFBYTE_ISA {

// Fills the chunk that `source` keeps, and multiplies nothing.
template <class Source>
HALFBYTE_INLINE void unpack(const Source& source, int units) {
  for (int unit = 0; unit < units; ++unit) {
    source.begin(unit);
    HALFBYTE_UNROLL for (int step = 0; step < kUnitSteps; ++step) {
      source.read(unit, 0, step, 0), source.read(unit, 0, step, 1);
    }
  }
}

// Adds one chunk of a panel times kAmxTokens tokens to `out`, leaving out the first `skipped`.
inline void add_amx_tile(const UnpackedChunk& chunk, const Factors& factors, int columns, int group,
                         const QuantizedChunk* inputs, int skipped, PanelRow* out) {
  // The tile unit runs this many blocks ahead of the vectors, which hides its latency.
  constexpr int kAhead = 3, kSlots = kAhead + 1;
  const int block_columns = min(group, kUnitColumns);
  const int blocks = columns / block_columns, group_blocks = group / block_columns;
  Dot dots[kSlots][kAmxTokens][2];
  const auto start = [&](int block) __attribute__((always_inline)) {
    if (block >= blocks) return;
    const int column = block * block_columns;
    tile_dots(block % 2, inputs->values + column, sizeof *inputs,
              chunk.codes[column / kUnitColumns][0][column % kUnitColumns / 4],
              dots[block % kSlots]);
  };
  for (int block = 0; block < kAhead; ++block) start(block);

  GroupSum sums[kAmxTokens][2];
  F32 totals[kAmxTokens][1][2] = {};
  for (int block = 0, g = 0; block < blocks; ++g) {
    for (int i = 0; i < group_blocks; ++i, ++block) {
      start(block + kAhead);
      const auto add_block = [&](bool first, bool last) __attribute__((always_inline)) {
        HALFBYTE_UNROLL for (int t = 0; t < kAmxTokens; ++t) {
          GroupSum sum[1][2];
          HALFBYTE_UNROLL for (int h = 0; h < 2; ++h) {
            I32 whole = I32(dots[block % kSlots][t][h]);
            if (first && last) whole += inputs[t].starts[block];
            sum[0][h] = add_scaled(first ? GroupSum{} : sums[t][h], Dot(whole),
                                   inputs[t].multipliers[block]);
            if (!last) sums[t][h] = sum[0][h];
          }
          if (last) add_group(sum, inputs + t, factors, g, totals[t]);
        }
      };
      if (i + 1 < group_blocks)
        i == 0 ? add_block(true, false) : add_block(false, false);
      else
        i == 0 ? add_block(true, true) : add_block(false, true);
    }
  }
  for (int t = skipped; t < kAmxTokens; ++t) add_totals(totals[t][0], inputs[t].scale, out[t]);
}

}  // namespace halfbyte::HALFBYTE_ISA
