// Operations on one row at a time.
#pragma once

#include "vector_math.h"

namespace halfbyte::HALFBYTE_ISA {

inline void add(float* x, const float* y, int count) {
  for (int i = 0; i < count; ++i) x[i] += y[i];
}

inline void rms_norm(const float* x, const float* weight, float eps, int count, float* out) {
  F32 squares{};
  for (int i = 0; i < count; i += kLanes) {
    const F32 values = load_some(x + i, count - i);
    squares = fma(values, values, squares);
  }
  const float mean = sum_of(squares) / count;
  // mean * 0 turns an overflow into NaN, where it would otherwise leave a row of zeros.
  const float factor = 1 / __builtin_sqrtf(mean + eps) + mean * 0;
  for (int i = 0; i < count; ++i) out[i] = x[i] * factor * weight[i];
}

inline void center(const float* x, int count, float* out) {
  F32 sums{};
  for (int i = 0; i < count; i += kLanes) sums += load_some(x + i, count - i);
  const float mean = sum_of(sums) / count;
  for (int i = 0; i < count; ++i) out[i] = x[i] - mean;
}

// The normal distribution's tail is Abramowitz and Stegun's 7.1.26, within 1e-7.
HALFBYTE_INLINE F32 gelu(F32 x) {
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0.0f};
  const F32 t = 1.0f / (1.0f + 0.231641888f * abs(x));
  F32 series = splat(1.061405429f);
  HALFBYTE_UNROLL for (const float term : kTerms) series = fma(series, t, splat(term));
  const F32 tail = 0.5f * series * exp(-0.5f * x * x);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

inline void activate(const Activation& given, const float* gate, const float* up, int count,
                     float* out) {
  const Activation how = given;  // a copy, which no store can change
  const auto at_most = [&](F32 x) { return x > how.limit ? splat(how.limit) : x; };  // keeps NaN
  for (int i = 0; i < count; i += kLanes) {
    const F32 x = at_most(load_some(gate + i, count - i));
    F32 y = how.erf ? gelu(x) : x / (1.0f + exp(-x * (how.slope + how.cubic * x * x)));
    if (up) y *= how.shift - at_most(-at_most(load_some(up + i, count - i)));
    store_some(out + i, count - i, y);
  }
}

inline void sigmoid_gate(float* x, const float* gate, bool one_gate, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const F32 gates = one_gate ? splat(*gate) : load_some(gate + i, count - i);
    store_some(x + i, count - i, load_some(x + i, count - i) / (1.0f + exp(-gates)));
  }
}

// limit * tanh(x / limit). Infinity becomes NaN, where it would otherwise pass for the limit.
inline void softcap(float* x, float limit, int count) {
  const float rate = -2 / limit;
  for (int i = 0; i < count; i += kLanes) {
    const F32 values = load_some(x + i, count - i), decay = exp(rate * abs(values));
    const F32 size = limit * (1.0f - decay) / (1.0f + decay);
    store_some(x + i, count - i, (values < 0.0f ? -size : size) + values * 0.0f);
  }
}

inline void rotate(float* __restrict head, const float* cos, const float* sin, int half) {
  for (int i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    head[i] = first * cos[i] - second * sin[i];
    head[half + i] = second * cos[i] + first * sin[i];
  }
}

inline float maximum(const float* x, int count) {
  F32 largest = splat(-kInfinity), not_numbers{};
  for (int i = 0; i < count; i += kLanes) {
    const F32 values = load_some(x + i, count - i, -kInfinity);
    largest = max(values, largest), not_numbers = values != values ? values : not_numbers;
  }
  return max_of(largest) + sum_of(not_numbers);
}

inline double exponentiate(const float* x, float shift, float factor, int count, float* out) {
  constexpr int kRun = 256;  // float sums of a whole vocabulary would lose its long tail
  double total = 0;
  for (int run = 0; run < count; run += kRun) {
    F32 sums{};
    for (int i = run; i < min(run + kRun, count); i += kLanes) {
      const F32 weights = exp((load_some(x + i, count - i, -kInfinity) - shift) * factor);
      store_some(out + i, count - i, weights);
      sums += weights;
    }
    total += sum_of(sums);
  }
  return total;
}

inline uint32_t read_through(const uint8_t* data, int64_t bytes) {
  U32 seen{};
  for (int64_t line = 0; line < bytes; line += kCacheLine) {
    prefetch(data + line, 4096);
    HALFBYTE_UNROLL for (int i = 0; i < kCacheLine; i += kVectorBytes) seen |=
        load<U32>(data + line + i);
  }
  return reduce<uint32_t>(seen, [](auto a, auto b) { return a | b; });
}

}  // namespace halfbyte::HALFBYTE_ISA
