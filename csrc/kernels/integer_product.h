// Quantized weights times 8-bit inputs: which tile takes which tokens.
#pragma once

#include "common_factors.h"
#include "integer_tile.h"
#include "sweep.h"
#ifdef HALFBYTE_AMX
#include "amx_tile.h"
#endif

namespace halfbyte::HALFBYTE_ISA {

constexpr int kFirstTileTokens = 4;  // it needs registers for unpacking too

template <int kBits, bool kTable, Grouping kGrouping>
void add_chunk(const PackedMatrix& matrix, FactorReader read, int panel, int chunk,
               const QuantizedChunk* inputs, int tokens, PanelRow* sums) {
  const int first = chunk * kChunkColumns, columns = min(kChunkColumns, matrix.columns - first);
  const int units = columns / kUnitColumns, group_units = matrix.group / kUnitColumns;
  const int group_bits = __builtin_ctz(matrix.group);
  Factors factors;
  factors.needs_offsets = !matrix.common_zero;
  read(matrix, panel, first >> group_bits, columns >> group_bits, Rounding::kSmallTable, factors);

  ExpandedChunk room;
  const uint8_t* codes = find_units<kBits>(matrix, panel, first, columns, room);
  const U32 table = load<U32>(matrix.small_table);
  if (tokens <= kFirstTileTokens) {
    return with_constant<kFirstTileTokens>(tokens, [&](auto count) {
      add_tile<count.value, kGrouping>(FromMatrix<kBits, kTable, false>{codes, table, nullptr},
                                       factors, units, group_units, inputs, sums);
    });
  }

  // When several panels take turns, what follows a panel's last chunk is another group's first.
  int64_t ahead = kPrefetchBytes;
  if (const int panels = panels_at_once(tokens); panels > 1) {
    ahead = kChunkUnits * Unit<kBits>::kBytes;
    if (first + columns == matrix.columns) {
      ahead = panels * matrix.panel_bytes - chunk * ahead;
      prefetch_factors(matrix, panel + panels);
    }
  }
  UnpackedChunk kept;
  const FromMatrix<kBits, kTable, true> packed{codes, table, &kept, ahead};
#ifdef HALFBYTE_AMX
  if (tokens >= kAmxTokens) {
    unpack(packed, units);
    for (int t = 0; t < tokens; t += kAmxTokens) {
      const int start = min(t, tokens - kAmxTokens);  // the last tile overlaps the one before
      add_amx_tile(kept, factors, columns, matrix.group, inputs + start, t - start, sums + start);
    }
    return;
  }
#endif
  add_tile<kFirstTileTokens, kGrouping>(packed, factors, units, group_units, inputs, sums);
  const FromKept<typename decltype(packed)::Shape> unpacked{&kept};
  constexpr int kTileTokens = tile_tokens(kGrouping == Grouping::kManyUnits);
  for (int t = kFirstTileTokens; t < tokens;) {
    // The last two tiles share their tokens evenly, since a narrow one is slow.
    const int left = tokens - t;
    const int size = left <= kTileTokens ? left : min(kTileTokens, ceil_div(left, 2));
    with_constant<kTileTokens>(size, [&](auto count) {
      add_tile<count.value, kGrouping>(unpacked, factors, units, group_units, inputs + t, sums + t);
    });
    t += size;
  }
}

template <int kBits, bool kTable>
auto chunk_kernel(int group) {
  if (group < kUnitColumns) return add_chunk<kBits, kTable, Grouping::kHalfUnit>;
  if (group == kUnitColumns) return add_chunk<kBits, kTable, Grouping::kUnit>;
  return add_chunk<kBits, kTable, Grouping::kManyUnits>;
}

inline void multiply_integers(const Product& product, int first_panel, int end_panel) {
  const PackedMatrix& matrix = *product.matrix;
  // Tiles prefetch only further ahead, and would begin by waiting for one line after another.
  prefetch_factors(matrix, first_panel);
  for (int line = 0; line < kPrefetchBytes; line += kCacheLine)
    prefetch(matrix.data, first_panel * matrix.panel_bytes + line);
  auto kernel = chunk_kernel<4, true>(matrix.group);
  if (matrix.levels == Levels::kUniform) {
    with_bits(matrix.bits,
              [&](auto bits) { kernel = chunk_kernel<bits.value, false>(matrix.group); });
  }
#ifdef HALFBYTE_AMX
  const TileShapes shapes(product.tokens, min(matrix.group, kUnitColumns));
#endif
  const FactorReader read = factor_reader(matrix);
  const auto* inputs = static_cast<const QuantizedChunk*>(product.inputs);
  sweep(product, first_panel, end_panel, ceil_div(matrix.columns, kChunkColumns),
        [&](int panel, int chunk, int token, int tokens, PanelRow* sums) {
          kernel(matrix, read, panel, chunk, inputs + int64_t{chunk} * product.tokens + token,
                 tokens, sums);
        });
}

}  // namespace halfbyte::HALFBYTE_ISA
