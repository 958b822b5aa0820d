// Attention over the paged cache, with a running softmax.
//
// Positions are taken in spans that start at multiples of kSpan, and a position that a query
// cannot see adds exactly nothing. So a query's result does not depend on which others share its
// task. Keys are stored transposed, which makes both products the same micro-kernel.
#pragma once

#include "../memory.h"
#include "float_tile.h"

namespace halfbyte::HALFBYTE_ISA {

constexpr int kSpan = 4 * kBlockTokens;
static_assert(kBlockTokens % kPanelRows == 0);

// One KV head's part of a block.
template <class Entry>
struct CachedHead {
  Entry *keys, *values;
  float *key_scales, *value_scales;

  CachedHead(const CacheLayer& cache, int block, int head) {
    keys =
        reinterpret_cast<Entry*>(cache.data + block * cache.block_bytes + head * cache.head_bytes);
    values = keys + cache.heads.dim * kBlockTokens;
    key_scales = reinterpret_cast<float*>(values + kBlockTokens * cache.padded_dim);
    value_scales = key_scales + kBlockTokens;
  }
};

// Stores x[i] at out[i * stride], and returns the scale that it must be read back with. Entries are
// always finite, and NaN goes in the scale, which only the queries that see this token read.
inline float store_entries(const float* x, int count, float* out, int stride) {
  bool finite = true;
  for (int i = 0; i < count; ++i) finite &= __builtin_isfinite(x[i]);
  for (int i = 0; i < count; ++i) out[i * stride] = finite ? x[i] : 0;
  return finite ? 1 : __builtin_nanf("");
}

template <class Integer>
float store_entries(const float* x, int count, Integer* out, int stride) {
  constexpr float kHighest = (1 << (8 * sizeof(Integer) - 1)) - 1;
  F32 largest{}, poison{};
  for (int i = 0; i < count; i += kLanes) {
    const F32 values = load_some(x + i, count - i);
    largest = max(largest, abs(values)), poison = fma(values, F32{}, poison);
  }
  const float step = max(max_of(largest) / kHighest, 1e-30f), per_step = 1 / step;
  for (int i = 0; i < count; i += kLanes) {
    const I32 levels = nearest(load_some(x + i, count - i) * per_step);
    for (int lane = 0; lane < min(kLanes, count - i); ++lane)
      out[(i + lane) * stride] = levels[lane];
  }
  return step + sum_of(poison);
}

// A few of a key's elements are far larger than the rest, and would leave those hardly any of 8
// bits. This Hadamard transform spreads them out. It is orthogonal, so done to the queries too it
// changes no score.
inline void spread(float* x, int count) {
  const int size = count & -count;
  for (int half = 1; half < size; half *= 2) {
    for (int pair = 0; pair < count; pair += 2 * half) {
      for (int i = pair; i < pair + half; ++i) {
        const float first = x[i], second = x[i + half];
        x[i] = first + second, x[i + half] = first - second;
      }
    }
  }
  const float shrink = 1 / __builtin_sqrtf(size);
  for (int i = 0; i < count; ++i) x[i] *= shrink;
}

template <class Entry>
void store_token(const CacheLayer& cache, const float* qkv, int block, int slot) {
  const int query_heads = cache.heads.query, kv_heads = cache.heads.kv, dim = cache.heads.dim;
  for (int head = 0; head < kv_heads; ++head) {
    const CachedHead<Entry> to(cache, block, head);
    const float *key = qkv + (query_heads + head) * dim, *value = key + kv_heads * dim;
    if constexpr (sizeof(Entry) == 1) {
      auto* copy = static_cast<float*>(scratch(Scratch::kTask, dim * sizeof(float)));
      __builtin_memcpy(copy, key, dim * sizeof(float));
      spread(copy, dim);
      key = copy;
    }
    to.key_scales[slot] = store_entries(key, dim, to.keys + slot, kBlockTokens);
    to.value_scales[slot] = store_entries(value, dim, to.values + slot * cache.padded_dim, 1);
  }
}

struct SpanScales {
  alignas(kCacheLine) float keys[kSpan], values[kSpan];
};

// The softmax of one query so far.
struct RunningSoftmax {
  float peak, total;

  // Turns a span's scores into the weights of its values; entries [begin, end) are visible, and
  // the first `count` are used. Rescales what `output` has gathered to the new peak.
  HALFBYTE_INLINE void add(float* scores, int count, int begin, int end, const SpanScales& scales,
                           float* output, int padded_dim) {
    if (begin <= 0 && end >= kSpan)  // with constants, the usual case compiles to no tests
      add_visible(scores, kSpan, 0, kSpan, scales, output, padded_dim);
    else
      add_visible(scores, count, begin, end, scales, output, padded_dim);
  }

  HALFBYTE_INLINE void add_visible(float* scores, int count, int begin, int end,
                                   const SpanScales& scales, float* output, int padded_dim) {
    const auto only_visible = [&](int i, F32 values, float others) {
      if (i >= begin && i + kLanes <= end) return values;
      const I32 index = lane_numbers() + i;
      return ((index >= begin) & (index < end)) ? values : splat(others);
    };
    F32 largest = splat(peak);
    for (int i = 0; i < count; i += kLanes) {
      const F32 score =
          only_visible(i, load<F32>(scores + i) * load<F32>(scales.keys + i), -kInfinity);
      store(scores + i, score);
      largest = max(score, largest);
    }
    if (const float new_peak = max_of(largest); new_peak != peak) {
      const F32 shrink = exp(splat(peak - new_peak));
      for (int i = 0; i < padded_dim; i += kLanes)
        store(output + i, load<F32>(output + i) * shrink);
      total *= shrink[0], peak = new_peak;
    }
    F32 sums{};
    for (int i = 0; i < count; i += kLanes) {
      const F32 weight = exp(load<F32>(scores + i) - peak);
      sums += weight;
      store(scores + i, only_visible(i, weight * load<F32>(scales.values + i), 0));
    }
    total += sum_of(sums);
  }
};

template <class Entry>
void attend(const CacheLayer& cache, const AttentionTask& task) {
  const int query_heads = cache.heads.query, kv_heads = cache.heads.kv, dim = cache.heads.dim;
  const int padded = cache.padded_dim, rows = task.tokens * task.head_count;
  const int kv_head = task.first_head / (query_heads / kv_heads);

  const size_t row_bytes = sizeof(float) * (2 * padded + kSpan) + sizeof(RunningSoftmax);
  float* queries = static_cast<float*>(scratch(Scratch::kTask, rows * row_bytes));
  float *outputs = queries + rows * padded, *scores = outputs + rows * padded;
  auto* softmax = reinterpret_cast<RunningSoftmax*>(scores + rows * kSpan);
  for (int r = 0; r < rows; ++r) {
    const int64_t token = r / task.head_count, head = task.first_head + r % task.head_count;
    const float* query = task.qkv + token * task.qkv_width + head * dim;
    for (int i = 0; i < dim; ++i) queries[r * padded + i] = query[i] * task.scales[token];
    if constexpr (sizeof(Entry) == 1) spread(queries + r * padded, dim);
    for (int i = 0; i < padded; ++i) outputs[r * padded + i] = 0;
    softmax[r] = task.sinks ? RunningSoftmax{task.sinks[head], 1} : RunningSoftmax{-3e38f, 0};
  }

  const int oldest = max(0, task.position - task.window + 1),
            end = max(task.position + task.tokens, task.shared_end);
  const auto block_at = [&](int position) {
    return CachedHead<Entry>(cache, task.block_table[min(position, end - 1) / kBlockTokens],
                             kv_head);
  };
  for (int span = oldest / kSpan * kSpan; span < end; span += kSpan) {
    const int first = max(span, oldest / kBlockTokens * kBlockTokens),
              last = min(span + kSpan, end);
    const int count = round_up(last - span, kBlockTokens);
    SpanScales scales{};

    for (int position = first; position < last; position += kBlockTokens) {
      const CachedHead<Entry> block = block_at(position);
      const int after = position + kBlockTokens;
      const Entry* next = after < last ? block_at(after).keys : block_at(first).values;
      for (int i = 0; i < 2 * kBlockTokens; i += kCacheLine / sizeof(float)) {
        prefetch(block_at(position + kSpan).key_scales + i, 0);
      }
      for (int slot = 0; slot < kBlockTokens; slot += kPanelRows) {
        for (int i = 0; i < dim; i += kMostDepth) {
          const auto multiply = i == 0 ? float_product<Result::kStored, Rows<const Entry>>
                                       : float_product<Result::kAdded, Rows<const Entry>>;
          multiply({queries + i, padded}, rows,
                   {block.keys + i * kBlockTokens + slot, kBlockTokens}, min(kMostDepth, dim - i),
                   {scores + position - span + slot, kSpan}, next + slot * dim);
        }
      }
      // Slots past the end hold what an earlier owner of the block left.
      const size_t scale_bytes = sizeof(float) * min(kBlockTokens, last - position);
      __builtin_memcpy(scales.keys + position - span, block.key_scales, scale_bytes);
      __builtin_memcpy(scales.values + position - span, block.value_scales, scale_bytes);
    }

    for (int r = 0; r < rows; ++r) {
      const int own_end = task.position + r / task.head_count + 1;
      softmax[r].add(scores + r * kSpan, count, own_end - min(task.window, end) - span,
                     max(own_end, task.shared_end) - span, scales, outputs + r * padded, padded);
    }

    for (int position = first; position < last; position += kBlockTokens) {
      const int after = position + kBlockTokens;
      const Entry* values = block_at(position).values;
      const Entry* next = after < last ? block_at(after).values : block_at(after).keys;
      for (int i = 0; i < padded; i += kPanelRows) {
        float_product<Result::kAdded>(
            {scores + position - span, kSpan}, rows, Rows<const Entry>{values + i, padded},
            min(kBlockTokens, last - position), {outputs + i, padded}, next + i * kBlockTokens);
      }
    }
  }

  for (int r = 0; r < rows; ++r) {
    const int64_t token = r / task.head_count, head = task.first_head + r % task.head_count;
    float* out = task.out + (token * query_heads + head) * dim;
    const float share = 1 / softmax[r].total;
    for (int i = 0; i < dim; ++i) out[i] = outputs[r * padded + i] * share;
  }
}

inline void store_token(const CacheLayer& cache, const float* qkv, int block, int slot) {
  if (cache.entry_bytes == 1) return store_token<int8_t>(cache, qkv, block, slot);
  (cache.entry_bytes == 4 ? store_token<float> : store_token<int16_t>)(cache, qkv, block, slot);
}

inline void attend(const CacheLayer& cache, const AttentionTask& task) {
  if (cache.entry_bytes == 1) return attend<int8_t>(cache, task);
  (cache.entry_bytes == 4 ? attend<float> : attend<int16_t>)(cache, task);
}

}  // namespace halfbyte::HALFBYTE_ISA
