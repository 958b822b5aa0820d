// Picks a token from a row of logits. halfbyte/backends/sampling.py describes the fields.
#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "device.h"

namespace halfbyte {

struct Draw {
  double temperature = 0, top_p = 1, min_p = 0, typical_p = 1;
  int64_t top_k = 0;
  uint64_t seed = 0, position = 0;
  std::span<const int32_t> adjusted_ids;
  std::span<const float> repetition, bias;
  std::optional<std::span<const uint32_t>> allowed;
  std::optional<int> id_limit, given, logprobs;
  bool top_p_first = false;
  bool processed_logprobs = false;
};

struct Drawn {
  int token = -1;
  std::optional<float> logprob;
  std::optional<int> rank;
  std::vector<std::pair<int, float>> top;
  const char* failure = nullptr;
};

Drawn sample(const Kernels& kernels, std::span<const float> logits, const Draw& draw);

}  // namespace halfbyte
