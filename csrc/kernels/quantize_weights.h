// Quantizes dense weights, a group at a time, with one row in each lane.
#pragma once

#include "vector_math.h"

namespace halfbyte::HALFBYTE_ISA {

// w = level * scale - offset
struct Grid {
  F32 scale, offset;
};

HALFBYTE_INLINE F32 reciprocal_or_zero(F32 x) { return abs(x) > 1e-30f ? 1.0f / x : F32{}; }

HALFBYTE_INLINE I32 nearest_code(F32 weight, F32 offset, F32 per_step, float top) {
  return nearest(min(splat(top), max(F32{}, (weight + offset) * per_step)));
}

// Tries grids a little narrower and wider than the weights' range. For the codes that each gives,
// least squares finds the best scale and offset; the pair with the least error wins.
inline Grid search_int4_grid(const F32* weights, int count) {
  F32 low = splat(kInfinity), high = splat(-kInfinity), sum{};
  for (int i = 0; i < count; ++i)
    low = min(low, weights[i]), high = max(high, weights[i]), sum += weights[i];
  const float n = count;
  const F32 mean = sum / n, step = (high - low) / 15.0f;
  Grid best{step, -low};
  F32 best_gain{};
  constexpr float kMargins[] = {-0.4f, -0.15f, 0.1f, 0.4f};  // in steps, cut from each end
  for (const float below : kMargins) {
    for (const float above : kMargins) {
      const F32 offset = -(low + below * step);
      const F32 per_step = reciprocal_or_zero(step * (1 - (below + above) / 15));
      F32 codes{}, squares{}, covariance{};
      for (int i = 0; i < count; ++i) {
        const F32 code = to_float(nearest_code(weights[i], offset, per_step, 15));
        codes += code, squares = fma(code, code, squares);
        covariance = fma(code, weights[i] - mean, covariance);
      }
      const F32 scale = covariance * reciprocal_or_zero(squares - codes * codes / n);
      const F32 gain = scale * covariance;  // how much of the weights' variance the codes explain
      const I32 better = gain > best_gain;
      best.scale = better ? scale : best.scale;
      best.offset = better ? scale * codes / n - mean : best.offset;
      best_gain = better ? gain : best_gain;
    }
  }
  return best;
}

// Fills `codes`. A weight that is not finite makes its group's scale NaN.
inline Grid quantize_group(const QuantizeTask& task, const F32* weights, int count, I32* codes) {
  F32 peak{}, poison{};
  for (int i = 0; i < count; ++i)
    peak = max(peak, abs(weights[i])), poison = fma(weights[i], F32{}, poison);
  const Grid grid = task.method == Method::kInt4   ? search_int4_grid(weights, count)
                    : task.method == Method::kInt8 ? Grid{peak / 127.0f, peak / 127.0f * 128.0f}
                                                   : Grid{peak, F32{}};
  const F32 per_step = reciprocal_or_zero(grid.scale);
  for (int i = 0; i < count; ++i) {
    if (task.method != Method::kTable) {
      codes[i] =
          nearest_code(weights[i], grid.offset, per_step, task.method == Method::kInt4 ? 15 : 255);
      continue;
    }
    codes[i] = I32{};
    for (int level = 0; level < 15; ++level) {  // a true comparison is -1
      codes[i] -= weights[i] * per_step > (task.table[level] + task.table[level + 1]) / 2;
    }
  }
  return {grid.scale + poison, grid.offset};
}

// Transposes `count` columns of a vector's worth of rows; rows past the end repeat the last.
inline void load_columns(const Strided& matrix, int first_row, int first_column, int count,
                         F32* out) {
  alignas(kCacheLine) float rows[kLanes][kMaxGroup];
  with_dense_type(matrix.type, matrix.data, [&]<class Element>(const Element* data) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t row = min<int64_t>(first_row + lane, matrix.rows - 1);
      const Element* from = data + row * matrix.row_stride + first_column;
      prefetch(from, 2 * kMaxGroup * sizeof(Element));
      int i = 0;
      for (; i + kLanes <= count; i += kLanes) store(rows[lane] + i, load_floats(from + i));
      if (i == count) continue;
      Element tail[kLanes] = {};
      __builtin_memcpy(tail, from + i, (count - i) * sizeof(Element));
      store(rows[lane] + i, load_floats(tail));
    }
  });
  for (int i = 0; i < count; ++i) {
    char* column = reinterpret_cast<char*>(out + i);
    HALFBYTE_UNROLL for (int lane = 0; lane < kLanes; ++lane)
        store(column + 4 * lane, rows[lane][i]);
  }
}

inline void quantize_weights(const QuantizeTask& task, int first_panel, int end_panel) {
  const int rows = task.weights.rows, columns = task.weights.columns;
  const int groups = ceil_div(columns, task.group);
  for (int row = first_panel * kPanelRows; row < min(end_panel * kPanelRows, rows); row += kLanes) {
    for (int g = 0; g < groups; ++g) {
      const int count = min(task.group, columns - g * task.group);
      F32 weights[kMaxGroup];
      I32 codes[kMaxGroup];
      load_columns(task.weights, row, g * task.group, count, weights);
      const Grid grid = quantize_group(task, weights, count, codes);
      for (int i = count; i < task.group; ++i) codes[i] = I32{};
      U32 words[kMaxGroup / 4];
      for (int i = 0; i < task.group; i += 4) {
        words[i / 4] = U32(codes[i]) | U32(codes[i + 1]) << 8 | U32(codes[i + 2]) << 16 |
                       U32(codes[i + 3]) << 24;
      }
      for (int lane = 0; lane < min(kLanes, rows - row); ++lane) {
        const int64_t entry = int64_t{row + lane} * groups + g;
        task.scales[entry] = grid.scale[lane], task.offsets[entry] = grid.offset[lane];
        uint8_t* out = task.codes + entry * task.group;
        for (int i = 0; i < task.group / 4; ++i) store(out + 4 * i, words[i][lane]);
      }
    }
  }
}

}  // namespace halfbyte::HALFBYTE_ISA
