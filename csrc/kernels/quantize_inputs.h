// Rounds the inputs of an integer product to 8 bits, each token on its own.
#pragma once

#include "panel.h"

namespace halfbyte::HALFBYTE_ISA {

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

template <int kBlock>
void quantize_chunk(const PackedMatrix& matrix, const float* x, int columns, QuantizedChunk& out) {
  const int blocks = columns / kBlock, group = matrix.group, code_bits = matrix.level_bits;
  const uint32_t zero = kDotsHaveStarts ? matrix.common_zero : 0;
  float peaks[kChunkColumns / kBlock] = {}, peak = 0;
  I32 highest{};  // as integers, infinity and NaN are above every number
  for (int b = 0; b < blocks; ++b) {
    I32 largest{};
    HALFBYTE_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      largest = max(largest, I32(abs(load<F32>(x + b * kBlock + i))));
    }
    highest = max(highest, largest), peaks[b] = max_of(F32(largest));
    if (code_bits > 5 && dot_depth(code_bits) == 4) {
      HALFBYTE_UNROLL for (int i = 0; i < kBlock; i += 16) {
        peaks[b] = max(peaks[b], peak_for_16_bit_sums(x + b * kBlock + i, code_bits));
      }
    }
    peak = max(peak, peaks[b]);
  }
  const float step = max(peak / (127 * kMostMultiplier), 1e-30f), per_step = 1 / step;
  // NaN if any input is not finite, which rounding would otherwise hide.
  out.scale = step + sum_of(F32(highest) * 0.0f);

  int multipliers[kChunkColumns / kBlock];
  float per_level[kChunkColumns / kBlock];
  for (int b = 0; b < kChunkColumns / kBlock; ++b) {
    const float needed = min(peaks[b] * per_step * (1.0f / 127), kMostMultiplier - 1.0f);
    multipliers[b] = static_cast<int>(needed) + 1, per_level[b] = per_step / multipliers[b];
  }

  F32 group_sum{};
  for (int b = 0, g = 0; b < blocks; ++b) {
    int32_t levels[kBlock];
    I32 sum{};
    HALFBYTE_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      const I32 rounded = nearest(load<F32>(x + b * kBlock + i) * per_level[b]);
      store(levels + i, rounded), sum = I32(U32(sum) + U32(rounded));
    }
    _Pragma("GCC unroll 1")  // or GCC unrolls it before it can vectorize it
        for (int i = 0; i < kBlock; ++i) out.values[b * kBlock + i] = levels[i];
    out.multipliers[b] = multiplier_for(multipliers[b]);
    if (zero) {
      out.starts[b] = -zero * reduce<uint32_t>(U32(sum), [](auto a, auto b) { return a + b; });
      continue;
    }
    if (kDotsHaveStarts) out.starts[b] = 0;
    group_sum = fma(to_float(sum), splat(static_cast<float>(multipliers[b])), group_sum);
    if (((b + 1) * kBlock & (group - 1)) == 0) {
      out.group_sums[g++] = -sum_of(group_sum), group_sum = F32{};
    }
  }
}

inline void quantize_inputs(const PackedMatrix& matrix, const float* x, int token, int tokens,
                            void* out) {
  const bool widens_halves = matrix.group < kUnitColumns || dot_depth(matrix.level_bits) == 4;
  const auto quantize =
      widens_halves ? quantize_chunk<kUnitColumns / 2> : quantize_chunk<kUnitColumns>;
  QuantizedChunk* chunk = static_cast<QuantizedChunk*>(out) + token;
  for (int first = 0; first < matrix.columns; first += kChunkColumns, chunk += tokens) {
    const int columns = min(kChunkColumns, matrix.columns - first);
    const bool in_place = !matrix.input_index && first + columns <= matrix.inputs;
    alignas(kCacheLine) float gathered[kChunkColumns];
    if (!in_place) gather_inputs(matrix, x, first, columns, gathered);
    quantize(matrix, in_place ? x + first : gathered, columns, *chunk);
  }
}

}  // namespace halfbyte::HALFBYTE_ISA
