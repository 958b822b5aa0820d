// Attention over a latent: one key for all heads, whose first part is also their value.
//
// It is stored once, transposed as keys are, and turned back as the second product converts it.
// Each segment of the context has a softmax of its own, and they are joined in order. So the bits
// are the same whether one thread sums them all or each has a thread.
#pragma once

#include <utility>

#include "attention.h"

namespace halfbyte::HALFBYTE_ISA {

// Trades the lanes of `a` that have bit kBit set in their number for those of `b` that do not.
template <int kBit, int... kLane>
HALFBYTE_INLINE void trade_lanes(F32& a, F32& b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
#define HALFBYTE_SHUFFLE(...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define HALFBYTE_SHUFFLE(...) __builtin_shuffle(a, b, I32{__VA_ARGS__})
#endif
  const F32 low = HALFBYTE_SHUFFLE((kLane & kBit ? kLane - kBit + kLanes : kLane)...);
  b = HALFBYTE_SHUFFLE((kLane & kBit ? kLane + kLanes : kLane + kBit)...);
  a = low;
#undef HALFBYTE_SHUFFLE
}

template <int kBit = 1>
HALFBYTE_INLINE void transpose(F32 (&square)[kLanes]) {
  HALFBYTE_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (!(i & kBit))
      trade_lanes<kBit>(square[i], square[i | kBit], std::make_integer_sequence<int, kLanes>{});
  }
  if constexpr (2 * kBit < kLanes) transpose<2 * kBit>(square);
}

// out[slot][i] = keys[i][slot], for a panel of a block's elements. Past `count`, the last repeats.
template <class Entry>
HALFBYTE_INLINE void read_values(const Entry* keys, int count, float* out) {
  for (int first = 0; first < kPanelRows; first += kLanes) {
    for (int slot = 0; slot < kBlockTokens; slot += kLanes) {
      F32 square[kLanes];
      HALFBYTE_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = load_floats(keys + min(first + i, count - 1) * kBlockTokens + slot);
      }
      transpose(square);
      HALFBYTE_UNROLL for (int i = 0; i < kLanes; ++i) {
        store(out + (slot + i) * kPanelRows + first, square[i]);
      }
    }
  }
}

// Copies a head's two parts out of a row and side by side. The key is the head after the queries.
template <class Entry>
void read_head(Heads heads, const float* row, int head, float scale, float* out) {
  const int latent = heads.latent, rotary = heads.dim - latent;
  const float* rotary_parts = row + (heads.query + 1) * latent;
  for (int i = 0; i < latent; ++i) out[i] = row[head * latent + i] * scale;
  for (int i = 0; i < rotary; ++i) out[latent + i] = rotary_parts[head * rotary + i] * scale;
  if constexpr (sizeof(Entry) == 1) spread(out, latent), spread(out + latent, rotary);
}

// The parts have a scale each, since only the latent has been normalized.
template <class Entry>
void store_latent(const CacheLayer& cache, const float* qkv, int block, int slot) {
  const int dim = cache.heads.dim, latent = cache.heads.latent;
  auto* key = static_cast<float*>(scratch(Scratch::kTask, dim * sizeof(float)));
  read_head<Entry>(cache.heads, qkv, cache.heads.query, 1, key);
  const CachedHead<Entry> to(cache, block, 0);
  Entry* entries = to.keys + slot;
  to.key_scales[slot] = store_entries(key, latent, entries, kBlockTokens);
  to.value_scales[slot] =
      store_entries(key + latent, dim - latent, entries + latent * kBlockTokens, kBlockTokens);
}

// Each query's weighted latents, and after them its softmax.
struct LatentSums {
  float* data;
  int width;

  int padded() const { return width - kCacheLine / sizeof(float); }
  float* latents(int row) const { return data + row * width; }
  RunningSoftmax& softmax(int row) const {
    return *reinterpret_cast<RunningSoftmax*>(latents(row) + padded());
  }

  void clear(int rows) const {
    __builtin_memset(data, 0, sizeof(float) * rows * width);
    for (int r = 0; r < rows; ++r) softmax(r).peak = -3e38f;
  }

  void join(const LatentSums& other, int rows) const {
    for (int r = 0; r < rows; ++r) {
      RunningSoftmax &own = softmax(r), added = other.softmax(r);
      const float peak = max(own.peak, added.peak);
      const F32 keep = exp(splat(own.peak - peak)), take = exp(splat(added.peak - peak));
      own = {peak, own.total * keep[0] + added.total * take[0]};
      for (int i = 0; i < padded(); i += kLanes) {
        float* sum = latents(r) + i;
        store(sum, fma(load<F32>(other.latents(r) + i), take, load<F32>(sum) * keep));
      }
    }
  }
};

// Adds the positions from `oldest` to `end` that lie in one span. `scores` is [2][rows][kSpan].
template <class Entry>
void add_latent_span(const CacheLayer& cache, const AttentionTask& task, int span, int oldest,
                     int end, Rows<const float> queries, float* scores, const LatentSums& sums) {
  const int dim = cache.heads.dim, latent = cache.heads.latent;
  const int rows = task.tokens * task.head_count;
  const int first = max(span, oldest / kBlockTokens * kBlockTokens), last = min(span + kSpan, end);
  const int count = round_up(last - span, kBlockTokens);
  const auto block_at = [&](int position) {
    return CachedHead<Entry>(cache, task.block_table[min(position, end - 1) / kBlockTokens], 0);
  };
  float* rotary_scores = scores + rows * kSpan;
  SpanScales scales{};  // until the scores are scaled, `keys` has those of the rotary parts

  for (int position = first; position < last; position += kBlockTokens) {
    const CachedHead<Entry> block = block_at(position), next = block_at(position + kBlockTokens);
    for (int i = 0; i < 2 * kBlockTokens; i += kCacheLine / sizeof(float))
      prefetch(next.key_scales + i, 0);
    for (int slot = 0; slot < kBlockTokens; slot += kPanelRows) {
      const auto score = [&](int begin, int stop, float* out) {
        for (int i = begin; i < stop; i += kMostDepth) {
          const auto multiply = i == begin ? float_product<Result::kStored, Rows<const Entry>>
                                           : float_product<Result::kAdded, Rows<const Entry>>;
          multiply({queries.data + i, queries.stride}, rows,
                   {block.keys + i * kBlockTokens + slot, kBlockTokens}, min(kMostDepth, stop - i),
                   {out + position - span + slot, kSpan}, next.keys + slot * dim + i * kPanelRows);
        }
      };
      score(0, latent, scores), score(latent, dim, rotary_scores);
    }
    const size_t scale_bytes = sizeof(float) * min(kBlockTokens, last - position);
    __builtin_memcpy(scales.values + position - span, block.key_scales, scale_bytes);
    __builtin_memcpy(scales.keys + position - span, block.value_scales, scale_bytes);
  }

  for (int i = 0; i < count; i += kLanes) {
    const F32 of_latent = load<F32>(scales.values + i), of_rotary = load<F32>(scales.keys + i);
    for (int at = i; at < rows * kSpan; at += kSpan) {
      const F32 rotary = load<F32>(rotary_scores + at) * of_rotary;
      store(scores + at, fma(load<F32>(scores + at), of_latent, rotary));
    }
    store(scales.keys + i, splat(1.0f));
  }
  for (int r = 0; r < rows; ++r) {
    const int visible_end = task.position + r / task.head_count + 1 - span;
    sums.softmax(r).add(scores + r * kSpan, count, visible_end - min(task.window, end), visible_end,
                        scales, sums.latents(r), sums.padded());
  }

  for (int i = 0; i < latent; i += kPanelRows) {
    alignas(kCacheLine) float values[kSpan * kPanelRows];
    for (int position = first; position < last; position += kBlockTokens) {
      const Entry* keys = block_at(position).keys + i * kBlockTokens;
      float* out = values + (position - first) * kPanelRows;
      if (latent - i >= kPanelRows)  // with a constant, the usual case compiles to no tests
        read_values(keys, kPanelRows, out);
      else
        read_values(keys, latent - i, out);
    }
    float_product<Result::kAdded>({scores + first - span, kSpan}, rows,
                                  Rows<const float>{values, kPanelRows}, last - first,
                                  {sums.data + i, sums.width}, nullptr);
  }
}

// Sums the task's one segment into its partials; or joins those; or does both for every segment.
template <class Entry>
void attend_latent(const CacheLayer& cache, const AttentionTask& task) {
  const Heads heads = cache.heads;
  const int rows = task.tokens * task.head_count, width = partial_width(heads);
  const int query_width = round_up(heads.dim, 32) + 16;  // an odd number of cache lines
  const size_t row_bytes = sizeof(float) * (query_width + 2 * kSpan + 2 * width);
  float* queries = static_cast<float*>(scratch(Scratch::kTask, rows * row_bytes));
  float* scores = queries + rows * query_width;
  const LatentSums whole{scores + 2 * rows * kSpan, width};
  const bool apart = task.segment >= 0, summed = task.partials && !apart;
  const auto head_of = [&](int row) { return task.first_head + row % task.head_count; };

  for (int r = 0; r < rows && !summed; ++r) {
    const int token = r / task.head_count;
    read_head<Entry>(heads, task.qkv + token * task.qkv_width, head_of(r), task.scales[token],
                     queries + r * query_width);
  }
  if (!apart) whole.clear(rows);
  for (int r = 0; r < rows && task.sinks; ++r) whole.softmax(r) = {task.sinks[head_of(r)], 1};

  const int oldest = max(0, task.position - task.window + 1), end = task.position + task.tokens;
  for (int segment = max(task.segment, 0); segment_start(segment) < end; ++segment) {
    const int first = max<int>(segment_start(segment), oldest / kSpan * kSpan);
    const int last = min<int64_t>(segment_start(segment + 1), end);
    const LatentSums part{
        task.partials ? task.partials + segment * rows * width : whole.latents(rows), width};
    if (!summed && first < last) {
      part.clear(rows);
      for (int span = first; span < last; span += kSpan)
        add_latent_span<Entry>(cache, task, span, oldest, end, {queries, query_width}, scores,
                               part);
    }
    if (apart) break;
    if (first < last) whole.join(part, rows);
  }

  for (int r = 0; r < rows && !apart; ++r) {
    const int64_t token = r / task.head_count;
    float* out = task.out + (token * heads.query + head_of(r)) * heads.latent;
    const float share = 1 / whole.softmax(r).total;
    for (int i = 0; i < heads.latent; ++i) out[i] = whole.latents(r)[i] * share;
    if constexpr (sizeof(Entry) == 1) spread(out, heads.latent);  // which is its own inverse
  }
}

inline void store_latent(const CacheLayer& cache, const float* qkv, int block, int slot) {
  if (cache.entry_bytes == 1) return store_latent<int8_t>(cache, qkv, block, slot);
  (cache.entry_bytes == 4 ? store_latent<float> : store_latent<int16_t>)(cache, qkv, block, slot);
}

inline void attend_latent(const CacheLayer& cache, const AttentionTask& task) {
  if (cache.entry_bytes == 1) return attend_latent<int8_t>(cache, task);
  (cache.entry_bytes == 4 ? attend_latent<float> : attend_latent<int16_t>)(cache, task);
}

}  // namespace halfbyte::HALFBYTE_ISA
