// The two thin products of an adapter's update. Tokens come by pointer, so that an adapter's need
// not be neighbours, and nothing is copied.
#pragma once

#include "vector_math.h"

namespace halfbyte::HALFBYTE_ISA {

constexpr int kShrinkTokens = 3, kExpandTokens = 6;  // for twelve sums
constexpr int kUpdateReadAhead = 2048;

template <int kTokens, class Element>
void shrink_tile(const Element* a, int inputs, const float* const* x, float* const* ranks,
                 int first_rank) {
  F32 sums[kTokens][kRanksTogether] = {};
  const auto add = [&](const Element* block, const auto& read) __attribute__((always_inline)) {
    HALFBYTE_UNROLL for (int lane = 0; lane < kInputsTogether; lane += kLanes) {
      F32 values[kTokens];
      HALFBYTE_UNROLL for (int t = 0; t < kTokens; ++t) {
        values[t] = read(t, lane);
        keep_in_order(values[t]);  // or each is loaded again for every rank
      }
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

// Updates outputs [first, end) of a part. `first` begins a block. If `kPlain`, so does `end`, and
// there is neither gain nor bias.
template <int kTokens, bool kPlain, class Element>
__attribute__((noinline)) void expand_tile(const UpdatePart part, const Element* b, int first,
                                           int end, const float* const* ranks, float* const* y) {
  constexpr int kVectors = min(kTokens > 2 ? 2 : 4, kOutputsTogether / kLanes);
  const float* shrunk[kTokens];
  HALFBYTE_UNROLL for (int t = 0; t < kTokens; ++t) shrunk[t] = ranks[t] + part.first_rank;
  for (int output = first; output < end; output += kVectors * kLanes) {
    const int within = output % kOutputsTogether;
    const Element* column = b + int64_t{output - within} * part.rank + within;
    F32 sums[kTokens][kVectors] = {};
    HALFBYTE_UNROLL for (int t = 0; t < kTokens; ++t) {
      for (int line = 0; line < kVectors * kLanes; line += kCacheLine / sizeof(float))
        __builtin_prefetch(y[t] + part.first_output + min(output + line + 64, end - 1), 1);
    }
    for (int r = 0; r < part.rank; ++r, column += kOutputsTogether) {
      prefetch(column, kUpdateReadAhead);
      F32 weights[kVectors];
      HALFBYTE_UNROLL for (int v = 0; v < kVectors; ++v) {
        weights[v] = load_floats(column + v * kLanes);
      }
      HALFBYTE_UNROLL for (int t = 0; t < kTokens; ++t) {
        const F32 value = splat(shrunk[t][r]);
        HALFBYTE_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[t][v] = fma(value, weights[v], sums[t][v]);
        }
      }
    }
    HALFBYTE_UNROLL for (int t = 0; t < kTokens; ++t) {
      float* out = y[t] + part.first_output + output;
      HALFBYTE_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int at = output + v * kLanes, left = kPlain ? kLanes : end - at;
        if (left <= 0) continue;
        F32 result = load_some(out + v * kLanes, left);
        if (!kPlain && part.gain) result *= load<F32>(part.gain + at);
        if (!kPlain && part.bias) result += load<F32>(part.bias + at);
        store_some(out + v * kLanes, left, fma(sums[t][v], splat(part.scale), result));
      }
    }
  }
}

// Calls body(typed weights, Constant<tokens>, first token) for each tile of the task's tokens.
template <int kMost, class Body>
HALFBYTE_INLINE void for_update_tiles(const UpdateTask& task, const void* weights,
                                      const Body& body) {
  for (int t = 0, size; t < task.tokens; t += size) {
    const int left = task.tokens - t;  // shared evenly, since a narrow tile is slow
    size = ceil_div(left, ceil_div(left, kMost));
    with_constant<kMost>(size, [&](auto count) {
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
  for_update_tiles<kShrinkTokens>(task, update.a, [&](const auto* a, auto count, int t) {
    shrink_tile<count.value>(a + before, update.inputs, task.x + t, task.ranks + t, first_rank);
  });
}

inline void expand(const UpdateTask& task, const UpdatePart& part, int first, int end) {
  const bool is_plain = !part.gain && !part.bias && end % kOutputsTogether == 0;
  for_update_tiles<kExpandTokens>(task, part.b, [&](const auto* b, auto count, int t) {
    if (is_plain) {
      expand_tile<count.value, true>(part, b, first, end, task.ranks + t, task.y + t);
    } else {
      expand_tile<count.value, false>(part, b, first, end, task.ranks + t, task.y + t);
    }
  });
}

}  // namespace halfbyte::HALFBYTE_ISA
