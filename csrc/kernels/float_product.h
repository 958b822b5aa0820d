// Any weights times float32 inputs: dense and 8-bit float matrices, and all in exact precision.
#pragma once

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

// Columns [first, first + columns) of a quantized panel, as [column][row].
template <int kBits, class Level>
HALFBYTE_INLINE void dequantize(const PackedMatrix& matrix, int panel, int first, int columns,
                                const Level& level, float* out) {
  const int group_bits = __builtin_ctz(matrix.group);
  Factors factors;
  read_factors(matrix, panel, first >> group_bits, columns >> group_bits, Rounding::kNone, factors);
  const uint8_t* unit = matrix.data + panel * matrix.panel_bytes;
  unit += first / kUnitColumns * Unit<kBits>::kBytes;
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

inline void dequantize(const PackedMatrix& matrix, int panel, int first, int columns, float* out) {
  const auto uniform = [](U32 codes, int byte) { return to_float(I32(codes >> 8 * byte & 0xff)); };
  const auto float8 = [](U32 codes, int byte) { return from_float8(codes << (24 - 8 * byte)); };
  const auto tabled = [&](U32 codes, int byte) {
    return F32(gather(matrix.table, I32(codes >> 8 * byte & 0xff) * 4));
  };
  if (matrix.levels == Levels::kFloat8)
    return dequantize<8>(matrix, panel, first, columns, float8, out);
  with_bits(matrix.bits, [&](auto bits) {
    if (matrix.levels == Levels::kTable)
      dequantize<bits.value>(matrix, panel, first, columns, tabled, out);
    else
      dequantize<bits.value>(matrix, panel, first, columns, uniform, out);
  });
}

// Calls use(weights [column][row], columns) with one chunk of a panel, in a float type.
template <class Use>
HALFBYTE_INLINE void with_float_chunk(const PackedMatrix& matrix, int panel, int chunk,
                                      const Use& use) {
  const int first = chunk * kFloatChunkColumns;
  const int columns = min(kFloatChunkColumns, matrix.columns - first);
  if (matrix.bits == 0) {
    return with_dense_type(
        matrix.dense_type, matrix.data + panel * matrix.panel_bytes,
        [&](const auto* weights) { use(weights + first * kPanelRows, columns); });
  }
  alignas(kCacheLine) float weights[kFloatChunkColumns * kPanelRows];
  dequantize(matrix, panel, first, columns, weights);
  use(static_cast<const float*>(weights), columns);
}

inline void multiply_floats(const Product& product, int first_panel, int end_panel) {
  const PackedMatrix& matrix = *product.matrix;
  const auto add_chunk = [&](int panel, int chunk, int token, int tokens, PanelSums* sums) {
    const float* x =
        static_cast<const FloatChunk*>(product.inputs)[int64_t{chunk} * product.tokens + token];
    with_float_chunk(matrix, panel, chunk, [&]<class Element>(const Element* weights, int columns) {
      add_float_product<Element>({x, kFloatChunkColumns}, tokens, {weights, kPanelRows}, columns,
                                 {reinterpret_cast<float*>(sums), kPanelRows},
                                 weights + columns * kPanelRows);
    });
  };
  sweep(product, first_panel, end_panel, ceil_div(matrix.columns, kFloatChunkColumns), add_chunk);
}

inline void read_row(const PackedMatrix& matrix, int row, float* out) {
  const int half = row % kPanelRows / kLanes, lane = row % kLanes;
  for (int chunk = 0; chunk * kFloatChunkColumns < matrix.columns; ++chunk) {
    with_float_chunk(matrix, row / kPanelRows, chunk, [&](const auto* weights, int columns) {
      for (int i = 0, column = chunk * kFloatChunkColumns; i < columns; ++i, ++column) {
        const int input = matrix.input_index ? matrix.input_index[column] : column;
        if (input < 0 || input >= matrix.inputs) continue;
        out[input] = load_floats(weights + i * kPanelRows + half * kLanes)[lane];
      }
    });
  }
}

}  // namespace halfbyte::HALFBYTE_ISA
