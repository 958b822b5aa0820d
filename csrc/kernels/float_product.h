// Any weights times float32 inputs: dense and 8-bit float matrices, and all in exact precision.
#pragma once

#include "codebook.h"
#include "float_tile.h"
#include "sweep.h"

namespace halfbyte::HALFBYTE_ISA {

static_assert(kFloatChunkColumns % kMaxGroup == 0 && kFloatChunkColumns <= kMostDepth);

using FloatChunk = float[kFloatChunkColumns];

inline void arrange_inputs(const PackedMatrix& matrix, const float* x, int token, int tokens,
                           void* out) {
  FloatChunk* chunk = static_cast<FloatChunk*>(out) + token;
  for (int first = 0; first < matrix.columns; first += kFloatChunkColumns, chunk += tokens) {
    gather_inputs(matrix, x, first, min(kFloatChunkColumns, matrix.columns - first), *chunk);
  }
}

HALFBYTE_INLINE const Float8* float8_at(const PackedMatrix& matrix, int panel, int column) {
  return reinterpret_cast<const Float8*>(matrix.data + panel * matrix.panel_bytes) +
         column * kPanelRows;
}

// Columns [first, first + columns) of a quantized panel, as [column][row].
template <int kBits, class Level>
HALFBYTE_INLINE void dequantize(const PackedMatrix& matrix, int panel, int first, int columns,
                                const Factors& factors, const Level& level, float* out) {
  const int group_bits = __builtin_ctz(matrix.group);
  ExpandedChunk room;
  const uint8_t* unit = find_units<kBits>(matrix, panel, first, columns, room);
  for (int column = 0; column < columns; unit += Unit<kBits>::kBytes) {
    Unit<kBits>::prefetch_ahead(unit);
    for (int step = 0; step < kUnitSteps; ++step, column += 4) {
      HALFBYTE_UNROLL for (int h = 0; h < 2; ++h) {
        const U32 codes = Unit<kBits>::read(unit, step, h);
        const int g = column >> group_bits;
        const F32 scale = factors.scale[g][h], offset = -factors.offset[g][h];
        HALFBYTE_UNROLL for (int byte = 0; byte < 4; ++byte) {
          store(out + (column + byte) * kPanelRows + h * kLanes,
                fma(level(codes, byte), scale, offset));
        }
      }
    }
  }
}

inline void dequantize(const PackedMatrix& matrix, int panel, int first, int columns,
                       const Factors& factors, float* out) {
  if (matrix.levels == Levels::kFloat8) {
    const Rows<const Float8> levels{float8_at(matrix, panel, first), kPanelRows};
    for (int column = 0; column < columns; ++column) {
      const int g = column >> __builtin_ctz(matrix.group);
      HALFBYTE_UNROLL for (int h = 0; h < 2; ++h) {
        store(out + column * kPanelRows + h * kLanes,
              fma(levels.read(column, h), factors.scale[g][h], -factors.offset[g][h]));
      }
    }
    return;
  }
  const auto uniform = [](U32 codes, int byte) { return to_float(I32(codes >> 8 * byte & 0xff)); };
  const auto tabled = [&](U32 codes, int byte) {
    return F32(gather(matrix.table, I32(codes >> 8 * byte & 0xff) * 4));
  };
  with_bits(matrix.bits, [&](auto bits) {
    if (matrix.levels == Levels::kTable)
      dequantize<bits.value>(matrix, panel, first, columns, factors, tabled, out);
    else
      dequantize<bits.value>(matrix, panel, first, columns, factors, uniform, out);
  });
}

// Float8 weights with one scale for each row, which a tile converts as it reads them.
struct ScaledFloat8 {
  static constexpr int kElementBytes = 1;
  const Float8* data;
  F32 scales[2];  // times kFloat8Unit

  HALFBYTE_INLINE F32 read(int column, int half) const {
    return load_float8_in_units(data + column * kPanelRows + half * kLanes) * scales[half];
  }
};

// Calls use(weights, columns) with one chunk of a panel, where weights.read(column, half) is
// floats.
template <class Use>
HALFBYTE_INLINE void with_float_chunk(const PackedMatrix& matrix, int panel, int chunk,
                                      const Use& use) {
  const int first = chunk * kFloatChunkColumns;
  const int columns = min(kFloatChunkColumns, matrix.columns - first);
  if (matrix.bits == 0) {
    return with_dense_type(matrix.dense_type, matrix.data + panel * matrix.panel_bytes,
                           [&]<class Element>(const Element* weights) {
                             use(Rows<const Element>{weights + first * kPanelRows, kPanelRows},
                                 columns);
                           });
  }
  const int group_bits = __builtin_ctz(matrix.group), groups = columns >> group_bits;
  Factors factors;
  find_factors(matrix, panel, first >> group_bits, groups, Rounding::kNone, factors);
  const bool only_scaled = !matrix.factors[kZero].values && !matrix.factors[kOffset].values;
  if (matrix.levels == Levels::kFloat8 && groups == 1 && only_scaled) {
    const auto& [low, high] = factors.scale[0];
    return use(
        ScaledFloat8{float8_at(matrix, panel, first), {low * kFloat8Unit, high * kFloat8Unit}},
        columns);
  }
  alignas(kCacheLine) float weights[kFloatChunkColumns * kPanelRows];
  dequantize(matrix, panel, first, columns, factors, weights);
  use(Rows<const float>{weights, kPanelRows}, columns);
}

inline void multiply_floats(const Product& product, int first_panel, int end_panel) {
  const PackedMatrix& matrix = *product.matrix;
  const auto add_chunk = [&](int panel, int chunk, int token, int tokens, PanelRow* sums) {
    const float* x =
        static_cast<const FloatChunk*>(product.inputs)[int64_t{chunk} * product.tokens + token];
    with_float_chunk(matrix, panel, chunk, [&](const auto& weights, int columns) {
      float_product<Result::kAdded>({x, kFloatChunkColumns}, tokens, weights, columns,
                                    {reinterpret_cast<float*>(sums), kPanelRows},
                                    weights.data + columns * kPanelRows);
    });
  };
  sweep(product, first_panel, end_panel, ceil_div(matrix.columns, kFloatChunkColumns), add_chunk);
}

inline void read_row(const PackedMatrix& matrix, int row, float* out) {
  const int half = row % kPanelRows / kLanes, lane = row % kLanes;
  for (int chunk = 0; chunk * kFloatChunkColumns < matrix.columns; ++chunk) {
    with_float_chunk(matrix, row / kPanelRows, chunk, [&](const auto& weights, int columns) {
      for (int i = 0, column = chunk * kFloatChunkColumns; i < columns; ++i, ++column) {
        const int input = matrix.input_index ? matrix.input_index[column] : column;
        if (input < 0 || input >= matrix.inputs) continue;
        out[input] = weights.read(i, half)[lane];
      }
    });
  }
}

}  // namespace halfbyte::HALFBYTE_ISA
