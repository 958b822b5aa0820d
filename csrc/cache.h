// The paged cache of keys and values, and attention over it.
#pragma once

#include <span>

#include "device.h"

namespace halfbyte {

// A run of consecutive positions from each sequence, laid end to end.
struct Batch {
  std::span<const int32_t> positions;     // [tokens]
  std::span<const int32_t> starts;        // [sequences + 1]
  std::span<const int32_t> block_tables;  // [sequences][table_width]
  int64_t table_width;
  // [spans][2]: the rows, rising, where a part of a run begins and ends whose tokens see each
  // other.
  std::span<const int32_t> spans = {};
};

// Queries at position p are multiplied by 1 + beta * ln(1 + floor(p / length)).
struct QueryScaling {
  float beta = 0;
  int length = 1;
};

// One layer's way to attend.
struct Attention {
  int window = 0;                // 0 is none
  float scale = 0;               // 0 is 1 / sqrt(dim)
  const float* sinks = nullptr;  // [query heads]
  bool stores = true;            // or else rows hold only queries, for what is already stored
  QueryScaling query_scaling = {};
};

inline int64_t row_width(Heads heads) {
  return int64_t{heads.query + (heads.latent ? 1 : 2) * heads.kv} * heads.dim;
}

inline int64_t output_width(Heads heads) {
  return int64_t{heads.query} * (heads.latent ? heads.latent : heads.dim);
}

class Cache {
 public:
  Cache(int layers, Heads heads, int blocks, int entry_bytes);

  static int64_t block_bytes(int layers, Heads heads, int entry_bytes);

  Heads heads() const { return layout_.heads; }
  void release(int block);
  void copy(int source, int target);

  // Stores the batch's keys and values, then attends.
  // qkv is [tokens, row_width], and out [tokens, output_width].
  void attend(Device& device, int layer, const Batch& batch, const Attention& how, const float* qkv,
              float* out);

 private:
  void check(const Batch& batch, int window) const;

  CacheLayer layout_;
  int layers_, blocks_;
  Pages pages_;
};

}  // namespace halfbyte
