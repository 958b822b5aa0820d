// The gated delta rule, with the convolution before it and the gated norm after it.
//
// Columns of a head's matrix do not depend on each other. So a strip of them stays in the first
// cache while it takes a chunk of tokens, one by one, and one pass over it both applies a token's
// update and finds what the next token's key recalls. That sum has the same order when a pass of
// its own finds it, so no bit depends on where a chunk or a step begins.
#pragma once

#include "../memory.h"
#include "rowwise.h"

namespace halfbyte::HALFBYTE_ISA {

constexpr int kStrip = min(32, 4 * kLanes), kStripVectors = kStrip / kLanes;
constexpr int kDeltaChunk = 32;

struct StripRow {
  F32 vectors[kStripVectors];
};

// One head's queries, keys or values, on their way through the convolution.
struct Channels {
  const float* first_row;  // the run's
  int64_t row_stride;
  int dim, taps;
  const float* weights;  // [taps][dim]
  const float* tail;     // [taps - 1][dim]: the inputs before the run, or null for zeros

  const float* input(int token) const {
    if (token >= 0) return first_row + token * row_stride;
    return tail ? tail + (taps - 1 + token) * dim : nullptr;
  }

  // Returns the sum of the outputs' squares.
  float convolve(int token, float* out) const {
    const float* inputs[kMostTaps];
    for (int tap = 0; tap < taps; ++tap) inputs[tap] = input(token + tap + 1 - taps);
    F32 squares{};
    for (int i = 0; i < dim; i += kLanes) {
      prefetch(inputs[taps - 1] + i, 4 * row_stride * sizeof(float));
      F32 sum{};
      for (int tap = 0; tap < taps; ++tap) {
        if (!inputs[tap]) continue;
        sum = fma(load_some(weights + tap * dim + i, dim - i), load_some(inputs[tap] + i, dim - i),
                  sum);
      }
      sum /= 1.0f + exp(-sum);
      squares = fma(sum, sum, squares);
      store_some(out + i, dim - i, sum);
    }
    return sum_of(squares);
  }

  void convolve_to_length(int token, float length, float* out) const {
    const float squares = convolve(token, out);
    // squares * 0 turns an overflow into NaN, where it would otherwise leave zeros.
    const float factor = length / __builtin_sqrtf(squares + 1e-6f) + squares * 0;
    for (int i = 0; i < dim; ++i) out[i] *= factor;
  }

  void keep_tail(int token, float* out) const {
    for (int age = taps - 2; age >= 0; --age, out += dim) {
      const float* kept = input(token - age);
      for (int i = 0; i < dim; ++i) out[i] = kept ? kept[i] : 0;
    }
  }
};

inline StripRow recall(const float* strip, const float* key, int rows) {
  StripRow sums{};
  for (int row = 0; row < rows; ++row, strip += kStrip) {
    HALFBYTE_UNROLL for (int v = 0; v < kStripVectors; ++v) {
      sums.vectors[v] = fma(splat(key[row]), load<F32>(strip + v * kLanes), sums.vectors[v]);
    }
  }
  return sums;
}

// Applies one token to a strip. `inputs` holds its query, then its key; `values` become its
// outputs; and `recalled` goes from this token's to that of `next_key`.
HALFBYTE_INLINE void update(const float* from, float* to, int rows, const float* inputs,
                            const float* next_key, float decay, float beta, float* values,
                            StripRow& recalled) {
  StripRow change, read{}, next{};
  HALFBYTE_UNROLL for (int v = 0; v < kStripVectors; ++v) {
    change.vectors[v] = (load<F32>(values + v * kLanes) - decay * recalled.vectors[v]) * beta;
  }
  for (int row = 0; row < rows; ++row, from += kStrip, to += kStrip) {
    const F32 query = splat(inputs[row]), key = splat(inputs[rows + row]);
    const F32 later_key = splat(next_key[row]);
    HALFBYTE_UNROLL for (int v = 0; v < kStripVectors; ++v) {
      // The decay is the fused product, which is never rounded to a slow subnormal number.
      const F32 state = fma(splat(decay), load<F32>(from + v * kLanes), key * change.vectors[v]);
      store(to + v * kLanes, state);
      read.vectors[v] = fma(query, state, read.vectors[v]);
      next.vectors[v] = fma(later_key, state, next.vectors[v]);
    }
  }
  store(values, read);
  recalled = next;
}

inline void copy_columns(const float* from, int from_stride, float* to, int to_stride, int rows,
                         int columns) {
  for (int row = 0; row < rows; ++row) {
    __builtin_memcpy(to + row * to_stride, from + row * from_stride, columns * sizeof(float));
  }
}

inline void delta_net(const DeltaNet& net, const DeltaTask& task) {
  const int rows = net.key_dim, columns = net.value_dim, padded = round_up(columns, kStrip);
  const int sharing = net.heads / net.key_heads, key_head = task.head / sharing;
  const int64_t keys = net.key_heads * rows, values = net.heads * columns;
  const int64_t qkvz_width = 2 * (keys + values), matrix = int64_t{task.head} * rows * columns;

  const auto slot = [&](int token, int which) {
    const int32_t number = task.slots[2 * token + which];
    return number < 0 ? nullptr : task.states + number * task.slot_stride;
  };
  const float* const source = slot(0, 0);
  const int64_t firsts[] = {key_head * rows, keys + key_head * rows,
                            2 * keys + task.head * columns};
  const auto tail_at = [&](int part) { return values * rows + firsts[part] * (net.taps - 1); };
  const auto channels = [&](int part) {
    return Channels{task.qkvz + firsts[part],
                    qkvz_width,
                    part < 2 ? rows : columns,
                    net.taps,
                    net.convolution + firsts[part] * net.taps,
                    source ? source + tail_at(part) : nullptr};
  };
  const Channels parts[] = {channels(0), channels(1), channels(2)};

  const size_t bytes = (rows * padded + kDeltaChunk * (padded + 2 * rows)) * sizeof(float);
  auto* const held = static_cast<float*>(scratch(Scratch::kTask, bytes));  // [strip][rows][kStrip]
  float* const outputs = held + rows * padded;           // [chunk][padded], at first the values
  float* const inputs = outputs + kDeltaChunk * padded;  // [chunk][query, key]
  float decays[kDeltaChunk], betas[kDeltaChunk];

  for (int first = 0; first < task.tokens; first += kDeltaChunk) {
    const int count = min(kDeltaChunk, task.tokens - first);
    for (int t = 0; t < count; ++t) {
      const int token = first + t;
      parts[0].convolve_to_length(token, 1 / __builtin_sqrtf(rows), inputs + 2 * t * rows);
      parts[1].convolve_to_length(token, 1, inputs + (2 * t + 1) * rows);
      parts[2].convolve(token, outputs + t * padded);
      for (int i = columns; i < padded; ++i) outputs[t * padded + i] = 0;
      if (float* target = slot(token, 1)) {
        for (int part = task.head % sharing ? 2 : 0; part < 3; ++part)
          parts[part].keep_tail(token, target + tail_at(part));
      }
      const float* gates = task.gates + int64_t{token} * 2 * net.heads + task.head;
      const float time = gates[net.heads] + net.time_bias[task.head];
      const float softplus = time > 20 ? time : __builtin_log1pf(__builtin_expf(time));
      decays[t] = __builtin_expf(net.log_decay[task.head] * softplus);
      betas[t] = 1 / (1 + __builtin_expf(-gates[0]));
    }

    for (int column = 0; column < columns; column += kStrip) {
      // A whole strip goes straight from slot to slot. A narrower one is padded on the way.
      const int width = min(kStrip, columns - column);
      const int64_t in_slot = matrix + column * rows;
      const float* before = first ? slot(first - 1, 1) : source;
      float* const own = held + column * rows;
      const float* from = before && width == kStrip ? before + in_slot : own;
      if (!first && from == own) {
        __builtin_memset(own, 0, rows * kStrip * sizeof(float));
        if (before) copy_columns(before + in_slot, width, own, kStrip, rows, width);
      }
      StripRow recalled = recall(from, inputs + rows, rows);
      for (int t = 0; t < count; ++t) {
        float* const target = slot(first + t, 1);
        float* const to = target && width == kStrip ? target + in_slot : own;
        const float* next_key = inputs + (2 * min(t + 1, count - 1) + 1) * rows;
        update(from, to, rows, inputs + 2 * t * rows, next_key, decays[t], betas[t],
               outputs + t * padded + column, recalled);
        if (target && to == own) copy_columns(own, kStrip, target + in_slot, width, rows, width);
        from = to;
      }
    }

    for (int t = 0; t < count; ++t) {
      float* const raw = outputs + t * padded;
      const float* gate = parts[2].input(first + t) + values;
      rms_norm(raw, net.norm, net.eps, columns, raw);
      activate({}, gate, raw, columns, task.out + (first + t) * values + task.head * columns);
    }
  }
}

}  // namespace halfbyte::HALFBYTE_ISA
