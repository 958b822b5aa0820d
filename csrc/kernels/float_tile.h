// The float32 micro-kernel behind dense products and both products of attention.
#pragma once

#include "vector_math.h"

namespace halfbyte::HALFBYTE_ISA {

constexpr int kFloatTileRows = 6;  // 12 sums, 2 operands and a broadcast fill AVX2's registers

template <class Element>
struct Rows {
  Element* data;
  int64_t stride;
};

// c[r][0, 2 * kLanes) += the sum over k of a[r][k] * b[k][0, 2 * kLanes), in the order of k.
// As many bytes as it reads of b are prefetched at `next`.
template <int kRows, class Element>
__attribute__((noinline)) void add_float_tile(Rows<const float> a, Rows<const Element> b, int depth,
                                              Rows<float> c, const void* next) {
  F32 sums[kRows][2] = {};
  for (int k = 0; k < depth; ++k) {
    if constexpr (sizeof(Element) < sizeof(float)) prefetch(next, k * sizeof(Element) * kPanelRows);
    const F32 low = load_floats(b.data + k * b.stride),
              high = load_floats(b.data + k * b.stride + kLanes);
    HALFBYTE_UNROLL for (int r = 0; r < kRows; ++r) {
      const F32 value = splat(a.data[r * a.stride + k]);
      sums[r][0] = fma(value, low, sums[r][0]), sums[r][1] = fma(value, high, sums[r][1]);
    }
  }
  HALFBYTE_UNROLL for (int r = 0; r < kRows; ++r) {
    float* out = c.data + r * c.stride;
    store(out, load<F32>(out) + sums[r][0]);
    store(out + kLanes, load<F32>(out + kLanes) + sums[r][1]);
  }
}

// The same for any number of rows, and a depth of at most kMostDepth.
constexpr int kMostDepth = 256;

template <class Element>
void add_float_product(Rows<const float> a, int rows, Rows<const Element> b, int depth,
                       Rows<float> c, const void* next) {
  if constexpr (sizeof(Element) < sizeof(float)) {
    if (rows > 2 * kFloatTileRows) {  // converting once now costs less than in every tile
      alignas(kCacheLine) float converted[kMostDepth * kPanelRows];
      for (int k = 0; k < depth; ++k) {
        prefetch(next, k * sizeof(Element) * kPanelRows);
        store(converted + k * kPanelRows, load_floats(b.data + k * b.stride));
        store(converted + k * kPanelRows + kLanes, load_floats(b.data + k * b.stride + kLanes));
      }
      return add_float_product<float>(a, rows, {converted, kPanelRows}, depth, c, next);
    }
  }
  for (int r = 0; r < rows; r += kFloatTileRows) {
    with_constant<kFloatTileRows>(min(kFloatTileRows, rows - r), [&](auto count) {
      add_float_tile<count.value>({a.data + r * a.stride, a.stride}, b, depth,
                                  {c.data + r * c.stride, c.stride}, next);
    });
  }
}

}  // namespace halfbyte::HALFBYTE_ISA
