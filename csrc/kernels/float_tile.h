// The float32 micro-kernel behind dense products and both products of attention.
#pragma once

#include "vector_math.h"

namespace halfbyte::HALFBYTE_ISA {

constexpr int kFloatTileRows = 6;  // 12 sums, 2 operands and a broadcast fill AVX2's registers

template <class Element>
struct Rows {
  static constexpr int kElementBytes = sizeof(Element);
  Element* data;
  int64_t stride;

  HALFBYTE_INLINE F32 read(int row, int half) const {
    return load_floats(data + row * stride + half * kLanes);
  }
};

enum class Result { kAdded, kStored };

// c[r][0, 2 * kLanes) += the sum over k of a[r][k] * b[k][0, 2 * kLanes), in the order of k; or =
// if the result is stored. As many bytes as it converts of b are prefetched at `next`.
template <int kRows, Result kResult, class Source>
__attribute__((noinline)) void float_tile(Rows<const float> a, const Source b, int depth,
                                          Rows<float> c, const void* next) {
  F32 sums[kRows][2] = {};
  const auto add = [&](int k) __attribute__((always_inline)) {
    const F32 low = b.read(k, 0), high = b.read(k, 1);
    HALFBYTE_UNROLL for (int r = 0; r < kRows; ++r) {
      const F32 value = splat(a.data[r * a.stride + k]);
      sums[r][0] = fma(value, low, sums[r][0]), sums[r][1] = fma(value, high, sums[r][1]);
    }
  };
  constexpr int kRowBytes = Source::kElementBytes * kPanelRows;
  constexpr int kLineRows = ceil_div(kCacheLine, kRowBytes);
  int k = 0;
  for (; k + kLineRows <= depth; k += kLineRows) {
    if constexpr (Source::kElementBytes < 4) {
      prefetch(next, k * kRowBytes);
    } else {  // many rows share b, and the next tile's are too short for the hardware to foresee
      prefetch(a.data, (a.stride + k) * kRows * sizeof(float));
    }
    HALFBYTE_UNROLL for (int i = 0; i < kLineRows; ++i) add(k + i);
  }
  for (; k < depth; ++k) add(k);
  HALFBYTE_UNROLL for (int r = 0; r < kRows; ++r) {
    HALFBYTE_UNROLL for (int h = 0; h < 2; ++h) {
      float* out = c.data + r * c.stride + h * kLanes;
      store(out, kResult == Result::kAdded ? load<F32>(out) + sums[r][h] : sums[r][h]);
    }
  }
}

// The same for any number of rows, and a depth of at most kMostDepth.
constexpr int kMostDepth = 256;

template <Result kResult, class Source>
void float_product(Rows<const float> a, int rows, const Source& b, int depth, Rows<float> c,
                   const void* next) {
  if constexpr (Source::kElementBytes < 4) {
    if (rows > 2 * kFloatTileRows) {  // converting once now costs less than in every tile
      alignas(kCacheLine) float converted[kMostDepth * kPanelRows];
      const Source source = b;  // a copy, which the stores cannot alias
      for (int k = 0; k < depth; ++k) {
        prefetch(next, k * Source::kElementBytes * kPanelRows);
        store(converted + k * kPanelRows, source.read(k, 0));
        store(converted + k * kPanelRows + kLanes, source.read(k, 1));
      }
      const Rows<const float> floats{converted, kPanelRows};
      return float_product<kResult>(a, rows, floats, depth, c, next);
    }
  }
  for (int r = 0; r < rows; r += kFloatTileRows) {
    with_constant<kFloatTileRows>(min(kFloatTileRows, rows - r), [&](auto count) {
      float_tile<count.value, kResult>({a.data + r * a.stride, a.stride}, b, depth,
                                       {c.data + r * c.stride, c.stride}, next);
    });
  }
}

}  // namespace halfbyte::HALFBYTE_ISA
