// The two thin products of an adapter's update. Tokens come by pointer, so that an adapter's need
// not be neighbours, and nothing is copied.
#pragma once

#include "vector_math.h"

namespace halfbyte::HALFBYTE_ISA {

constexpr int kUpdateTileTokens = 3;  // with four vectors of weights, twelve sums
constexpr int kUpdateReadAhead = 2048;

template <int kTokens, class Element>
void shrink_tile(const Element* a, int inputs, const float* const* x, float* const* ranks,
                 int first_rank) {
  F32 sums[kTokens][kRanksTogether] = {};
  const auto add = [&](const Element* block, const auto& read) __attribute__((always_inline)) {
    HALFBYTE_UNROLL for (int lane = 0; lane < kInputsTogether; lane += kLanes) {
      F32 values[kTokens];
      HALFBYTE_UNROLL for (int t = 0; t < kTokens; ++t) values[t] = read(t, lane);
      HALFBYTE_UNROLL for (int r = 0; r < kRanksTogether; ++r) {
        const F32 weights = load_floats(block + r * kInputsTogether + lane);
        HALFBYTE_UNROLL for (int t = 0; t < kTokens; ++t) {
          sums[t][r] = fma(values[t], weights, sums[t][r]);
        }
      }
    }
  };
  constexpr int kBlock = kRanksTogether * kInputsTogether;
  int k = 0;
  for (; k + kInputsTogether <= inputs; k += kInputsTogether, a += kBlock) {
    HALFBYTE_UNROLL for (size_t line = 0; line < kBlock * sizeof *a; line += kCacheLine) {
      prefetch(a, kUpdateReadAhead + line);
    }
    add(a, [&](int t, int lane) { return load<F32>(x[t] + k + lane); });
  }
  if (k < inputs) {
    add(a, [&](int t, int lane) { return load_some(x[t] + k + lane, inputs - k - lane); });
  }
  HALFBYTE_UNROLL for (int t = 0; t < kTokens; ++t) {
    HALFBYTE_UNROLL for (int r = 0; r < kRanksTogether; ++r) {
      ranks[t][first_rank + r] = sum_of(sums[t][r]);
    }
  }
}

// Updates outputs [first, end) of a part. `first` begins a block.
template <int kTokens, class Element>
void expand_tile(const UpdatePart part, const Element* b, int first, int end,
                 const float* const* ranks, float* const* y) {
  constexpr int kVectors = min(4, kOutputsTogether / kLanes);
  for (int output = first; output < end; output += kVectors * kLanes) {
    const int within = output % kOutputsTogether;
    const Element* column = b + int64_t{output - within} * part.rank + within;
    F32 sums[kTokens][kVectors] = {};
    for (int r = 0; r < part.rank; ++r, column += kOutputsTogether) {
      HALFBYTE_UNROLL for (size_t line = 0; line < kOutputsTogether * sizeof *b;
                           line += kCacheLine) {
        prefetch(column, kUpdateReadAhead + line);
      }
      F32 values[kTokens];
      HALFBYTE_UNROLL for (int t = 0; t < kTokens; ++t) {
        values[t] = splat(ranks[t][part.first_rank + r]);
      }
      HALFBYTE_UNROLL for (int v = 0; v < kVectors; ++v) {
        const F32 weights = load_floats(column + v * kLanes);
        HALFBYTE_UNROLL for (int t = 0; t < kTokens; ++t) {
          sums[t][v] = fma(values[t], weights, sums[t][v]);
        }
      }
    }
    HALFBYTE_UNROLL for (int t = 0; t < kTokens; ++t) {
      HALFBYTE_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int at = output + v * kLanes, left = end - at;
        if (left <= 0) continue;
        float* out = y[t] + part.first_output + at;
        F32 result = load_some(out, left);
        if (part.gain) result *= load<F32>(part.gain + at);
        if (part.bias) result += load<F32>(part.bias + at);
        store_some(out, left, fma(sums[t][v], splat(part.scale), result));
      }
    }
  }
}

// Calls body(typed weights, Constant<tokens>, first token) for each tile of the task's tokens.
template <class Body>
HALFBYTE_INLINE void for_update_tiles(const UpdateTask& task, const void* weights,
                                      const Body& body) {
  for (int t = 0; t < task.tokens; t += kUpdateTileTokens) {
    with_constant<kUpdateTileTokens>(min(kUpdateTileTokens, task.tokens - t), [&](auto count) {
      if (task.update->type == Type::kFloat16) {
        body(static_cast<const Float16*>(weights), count, t);
      } else {
        body(static_cast<const float*>(weights), count, t);
      }
    });
  }
}

inline void shrink(const UpdateTask& task, int first_rank) {
  const PackedUpdate& update = *task.update;
  const int64_t before = int64_t{first_rank} * round_up(update.inputs, kInputsTogether);
  for_update_tiles(task, update.a, [&](const auto* a, auto count, int t) {
    shrink_tile<count.value>(a + before, update.inputs, task.x + t, task.ranks + t, first_rank);
  });
}

inline void expand(const UpdateTask& task, const UpdatePart& part, int first, int end) {
  for_update_tiles(task, part.b, [&](const auto* b, auto count, int t) {
    expand_tile<count.value>(part, b, first, end, task.ranks + t, task.y + t);
  });
}

}  // namespace halfbyte::HALFBYTE_ISA
