// Quantized weights times 8-bit inputs.
//
// Sums within a group are exact integers, and every token goes through the same float operations
// after them, so a token's result is the same bits in a tile of any size.
#pragma once

#include "sweep.h"

namespace halfbyte::HALFBYTE_ISA {

constexpr int kTileTokens = 4;
constexpr int kChunkUnits = kChunkColumns / kUnitColumns;
constexpr int kMostMultiplier = 512;
static_assert(int64_t{kMaxGroup} * 255 * 127 * kMostMultiplier < INT32_MAX,
              "a group's sum must fit");
static_assert(16 * kMostMultiplier <= INT16_MAX, "and so must the multiplier of a high nibble");

// Of 16 inputs, 8 meet in each 16-bit sum, which holds them if neither the positive nor the
// negative ones add up to more than INT16_MAX / the largest code. Returns the peak that their block
// must be scaled as if it had. That is seldom much above its real peak, and it spares widening the
// sums after every product.
HALFBYTE_INLINE float peak_for_16_bit_sums(const float* x, int code_bits) {
  using Step = float __attribute__((vector_size(16)));
  Step above{}, below{};
  for (int i = 0; i < 16; i += 4) {
    above += max(load<Step>(x + i), Step{}), below -= min(load<Step>(x + i), Step{});
  }
  const float most = max(max(above[0] + above[1], above[2] + above[3]),
                         max(below[0] + below[1], below[2] + below[3]));
  const int room = (INT16_MAX >> code_bits) - 4;  // each of the 8 may round up by a half
  return most * (127.0f / room);
}

inline void quantize_chunk(const float* x, int columns, int group, int code_bits,
                           QuantizedChunk& out) {
  const int block = min(group, kUnitColumns), blocks = columns / block;
  float peaks[kChunkColumns / kMinGroup], peak = 0;
  F32 poison{};  // NaN if any input is not finite, which rounding would otherwise hide
  for (int b = 0; b < blocks; ++b) {
    F32 largest{};
    for (int i = b * block; i < (b + 1) * block; i += kLanes) {
      const F32 values = load<F32>(x + i);
      largest = max(largest, abs(values)), poison = fma(values, F32{}, poison);
    }
    peaks[b] = max_of(largest);
    if (code_bits > 5 && dot_depth(code_bits) == 4) {
      for (int i = b * block; i < (b + 1) * block; i += 16) {
        peaks[b] = max(peaks[b], peak_for_16_bit_sums(x + i, code_bits));
      }
    }
    peak = max(peak, peaks[b]);
  }
  const float step = max(peak / (127 * kMostMultiplier), 1e-30f), per_step = 1 / step;
  out.scale = step + sum_of(poison);
  for (int b = 0, g = 0; b < blocks; ++g) {
    F32 sums{};
    for (const int end = b + group / block; b < end; ++b) {
      const float needed = min(peaks[b] * per_step * (1.0f / 127), kMostMultiplier - 1.0f);
      const int multiplier = static_cast<int>(needed) + 1;
      out.multipliers[b] = multiplier_for(multiplier);
      const float per_level = per_step / multiplier;
      for (int i = b * block; i < (b + 1) * block; i += kLanes) {
        using Bytes = int8_t __attribute__((vector_size(kLanes)));
        const I32 levels = nearest(load<F32>(x + i) * per_level);
        store(out.values + i, __builtin_convertvector(levels, Bytes));
        sums = fma(to_float(levels), splat(static_cast<float>(multiplier)), sums);
      }
    }
    out.group_sums[g] = -sum_of(sums);
  }
}

inline void quantize_inputs(const PackedMatrix& matrix, const float* x, int token, int tokens,
                            void* out) {
  QuantizedChunk* chunk = static_cast<QuantizedChunk*>(out) + token;
  for (int first = 0; first < matrix.columns; first += kChunkColumns, chunk += tokens) {
    const int columns = min(kChunkColumns, matrix.columns - first);
    alignas(kCacheLine) float gathered[kChunkColumns];
    gather_inputs(matrix, x, first, columns, gathered);
    quantize_chunk(gathered, columns, matrix.group, matrix.level_bits, *chunk);
  }
}

// How a dot product takes codes of some width: whole, or as two nibbles if they are too wide.
template <int kCodeBits>
struct Operand {
  static constexpr int kParts = dot_depth(kCodeBits) ? 1 : 2;
  static constexpr int kDepth = dot_depth(kParts == 1 ? kCodeBits : 4);
};

struct UnpackedChunk {
  U32 codes[kChunkUnits][2][kUnitSteps][2];  // [unit][part][step][half]
};

// Two sources of a chunk's codes. The first tile unpacks them from the matrix, and keeps them...
template <int kBits, bool kTable>
struct FromMatrix {
  using Shape = Operand<kTable ? kSmallTableBits : kBits>;
  const uint8_t* data;
  U32 table;
  UnpackedChunk* kept;

  HALFBYTE_INLINE void begin(int unit) const {
    Unit<kBits>::prefetch_ahead(data + unit * Unit<kBits>::kBytes);
  }

  template <bool kKeep>
  HALFBYTE_INLINE U32 read(int unit, int part, int step, int half) const {
    U32 codes = Unit<kBits>::read(data + unit * Unit<kBits>::kBytes, step, half);
    if constexpr (kTable) codes = lookup(table, codes);
    if constexpr (Shape::kParts == 2) codes = codes >> 4 * part & 0x0f0f0f0f;
    if constexpr (kKeep) kept->codes[unit][part][step][half] = codes;
    return codes;
  }
};

// ...for the tiles after it.
template <int kCodeBits>
struct FromKept {
  using Shape = Operand<kCodeBits>;
  const UnpackedChunk* kept;

  HALFBYTE_INLINE void begin(int) const {}

  template <bool>
  HALFBYTE_INLINE U32 read(int unit, int part, int step, int half) const {
    return kept->codes[unit][part][step][half];
  }
};

#define HALFBYTE_EACH_SUM(t, h) \
  HALFBYTE_UNROLL for (int t = 0; t < kTokens; ++t) HALFBYTE_UNROLL for (int h = 0; h < 2; ++h)

// Adds kSteps of a unit, which make one block of the inputs, to `sums`.
template <int kTokens, int kSteps, class Source>
HALFBYTE_INLINE void add_block(const Source& source, const QuantizedChunk* inputs, int unit,
                               int first_step, I32 (&sums)[kTokens][2]) {
  constexpr int kDepth = min(Source::Shape::kDepth, kSteps);
  constexpr bool kKeep = kTokens == kTileTokens;
  const int block = unit * (kUnitSteps / kSteps) + first_step / kSteps;
  HALFBYTE_UNROLL for (int part = 0; part < Source::Shape::kParts; ++part) {
    HALFBYTE_UNROLL for (int run = 0; run < kSteps; run += kDepth) {
      Dot dots[kTokens][2];
      HALFBYTE_UNROLL for (int i = 0; i < kDepth; ++i) {
        const int step = first_step + run + i;
        const U32 codes[2] = {source.template read<kKeep>(unit, part, step, 0),
                              source.template read<kKeep>(unit, part, step, 1)};
        HALFBYTE_EACH_SUM(t, h) {
          const I32 four = splat(load<int32_t>(inputs[t].values + unit * kUnitColumns + 4 * step));
          dots[t][h] = i == 0 ? dot(codes[h], four) : dot(dots[t][h], codes[h], four);
        }
      }
      HALFBYTE_EACH_SUM(t, h) {
        sums[t][h] += scale(dots[t][h], splat(inputs[t].multipliers[block] << 4 * part));
        keep_in_order(sums[t][h]);
      }
    }
  }
}

enum class Grouping { kHalfUnit, kUnit, kManyUnits };

// One chunk of a panel times kTokens tokens.
template <int kTokens, Grouping kGrouping, class Source>
__attribute__((noinline)) void add_tile(const Source source, const Factors& factors, int units,
                                        int group_units, const QuantizedChunk* inputs,
                                        PanelSums* out) {
  F32 totals[kTokens][2] = {};
  const auto add_group = [&](int g, const I32(&sums)[kTokens][2]) __attribute__((always_inline)) {
    HALFBYTE_EACH_SUM(t, h) {
      const F32 scaled = fma(to_float(sums[t][h]), factors.scale[g][h], totals[t][h]);
      totals[t][h] = fma(splat(inputs[t].group_sums[g]), factors.offset[g][h], scaled);
    }
  };
  for (int unit = 0, g = 0; unit < units;) {
    if constexpr (kGrouping == Grouping::kHalfUnit) {
      source.begin(unit);
      HALFBYTE_UNROLL for (int step = 0; step < kUnitSteps; step += kUnitSteps / 2) {
        I32 sums[kTokens][2] = {};
        add_block<kTokens, kUnitSteps / 2>(source, inputs, unit, step, sums);
        add_group(g++, sums);
      }
      ++unit;
    } else {
      I32 sums[kTokens][2] = {};
      const int end = unit + (kGrouping == Grouping::kUnit ? 1 : group_units);
      do {
        source.begin(unit);
        add_block<kTokens, kUnitSteps>(source, inputs, unit, 0, sums);
      } while (++unit < end);
      add_group(g++, sums);
    }
  }
  HALFBYTE_EACH_SUM(t, h)
  out[t].halves[h] = fma(totals[t][h], splat(inputs[t].scale), out[t].halves[h]);
}

#undef HALFBYTE_EACH_SUM

template <int kBits, bool kTable, Grouping kGrouping>
void add_chunk(const PackedMatrix& matrix, int panel, int chunk, const QuantizedChunk* inputs,
               int tokens, PanelSums* sums) {
  const int first = chunk * kChunkColumns, columns = min(kChunkColumns, matrix.columns - first);
  const int units = columns / kUnitColumns, group_units = matrix.group / kUnitColumns;
  const int group_bits = __builtin_ctz(matrix.group);
  Factors factors;
  read_factors(matrix, panel, first >> group_bits, columns >> group_bits, Rounding::kSmallTable,
               factors);

  UnpackedChunk kept;
  const uint8_t* panel_data = matrix.data + panel * matrix.panel_bytes;
  const FromMatrix<kBits, kTable> packed{panel_data + chunk * kChunkUnits * Unit<kBits>::kBytes,
                                         load<U32>(matrix.small_table), &kept};
  const FromKept<kTable ? kSmallTableBits : max(kBits, 4)> unpacked{&kept};
  for (int t = 0; t < tokens; t += kTileTokens) {
    if (t > 0 && tokens - t >= kTileTokens) {
      add_tile<kTileTokens, kGrouping>(unpacked, factors, units, group_units, inputs + t, sums + t);
      continue;
    }
    with_constant<kTileTokens>(min(kTileTokens, tokens - t), [&](auto count) {
      add_tile<count.value, kGrouping>(packed, factors, units, group_units, inputs + t, sums + t);
    });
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
  auto kernel = chunk_kernel<4, true>(matrix.group);
  if (matrix.levels == Levels::kUniform) {
    with_bits(matrix.bits,
              [&](auto bits) { kernel = chunk_kernel<bits.value, false>(matrix.group); });
  }
  const auto* inputs = static_cast<const QuantizedChunk*>(product.inputs);
  sweep(product, first_panel, end_panel, ceil_div(matrix.columns, kChunkColumns),
        [&](int panel, int chunk, int token, int tokens, PanelSums* sums) {
          kernel(matrix, panel, chunk, inputs + int64_t{chunk} * product.tokens + token, tokens,
                 sums);
        });
}

}  // namespace halfbyte::HALFBYTE_ISA
