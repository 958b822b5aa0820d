#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace halfbyte {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLargest = std::numeric_limits<float>::max();

// The greater key comes first, then the lower id: an order with no ties.
struct Candidate {
  float key;
  int id;

  bool operator<(const Candidate& other) const {
    return key != other.key ? key > other.key : id < other.id;
  }
};

// The first `count` in that order, without sorting the vocabulary.
std::vector<Candidate> best_of(std::span<const float> logits, size_t count) {
  std::vector<Candidate> heap;
  float to_beat = count ? -kInfinity : kInfinity;
  for (int id = 0; id < std::ssize(logits); ++id) {
    if (logits[id] <= to_beat) continue;
    if (heap.size() == count) std::pop_heap(heap.begin(), heap.end()), heap.pop_back();
    heap.push_back({logits[id], id});
    std::push_heap(heap.begin(), heap.end());
    if (heap.size() == count) to_beat = heap.front().key;
  }
  std::sort_heap(heap.begin(), heap.end());
  return heap;
}

// Keeps the shortest start of the order that weighs `mass`, by halving rather than sorting.
void keep_mass(std::vector<Candidate>& candidates, const float* weights, double mass) {
  auto begin = candidates.begin(), end = candidates.end();
  while (end - begin > 1) {
    const auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end);
    double first_half = 0;
    for (auto at = begin; at != middle; ++at) first_half += weights[at->id];
    if (first_half >= mass)
      end = middle;
    else
      begin = middle, mass -= first_half;
  }
  candidates.erase(end, candidates.end());
}

double total_of(const std::vector<Candidate>& candidates, const float* weights) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += weights[candidate.id];
  return total;
}

void keep_typical(std::vector<Candidate>& candidates, const float* weights, double share) {
  const double total = total_of(candidates, weights);
  double expected_log = 0;
  for (Candidate& c : candidates)
    expected_log += weights[c.id] / total * (c.key = std::log(weights[c.id]));
  for (Candidate& c : candidates) c.key = -std::abs(c.key - expected_log);
  keep_mass(candidates, weights, share * total);
}

bool has_top_k(const Draw& draw, int64_t vocab) { return draw.top_k > 0 && draw.top_k < vocab; }

bool has_filter(const Draw& draw, int64_t vocab) {
  return has_top_k(draw, vocab) || draw.top_p < 1 || draw.min_p > 0 || draw.typical_p < 1;
}

// The ids that pass the filters. The likeliest has weight 1, and all together weigh `total`.
std::vector<Candidate> filter(std::span<const float> logits, const float* weights, double total,
                              const Draw& draw) {
  const float least = std::clamp<float>(draw.min_p, std::numeric_limits<float>::denorm_min(), 1);
  std::vector<Candidate> candidates;
  if (has_top_k(draw, logits.size())) {
    candidates = best_of(logits, draw.top_k);
    if (!draw.top_p_first) total = total_of(candidates, weights);
  } else {
    // Ids below this weigh too little, all together, for top-p to reach them.
    const float floor = std::clamp<double>((1 - draw.top_p) * total / logits.size(), least, 1);
    for (int id = 0; id < std::ssize(logits); ++id) {
      if (weights[id] >= floor) candidates.push_back({logits[id], id});
    }
  }
  if (draw.top_p < 1) keep_mass(candidates, weights, draw.top_p * total);
  std::erase_if(candidates, [&](const Candidate& c) { return weights[c.id] < least; });
  if (draw.typical_p < 1) keep_typical(candidates, weights, draw.typical_p);
  return candidates;
}

// In [0, 1). SplitMix64's finalizer, twice, so that neighbouring seeds share no numbers.
double uniform(uint64_t seed, uint64_t position) {
  const auto mix = [](uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  };
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
  return (mix(mix(seed + kGolden) + (position + 1) * kGolden) >> 11) * 0x1p-53;
}

int pick(const std::vector<Candidate>& candidates, const float* weights, const Draw& draw) {
  double left = uniform(draw.seed, draw.position) * total_of(candidates, weights);
  for (const Candidate& candidate : candidates) {
    if ((left -= weights[candidate.id]) < 0) return candidate.id;
  }
  return candidates.back().id;
}

// Does `pick` among all ids that have any weight. Listing them would take several times as long.
int pick_any(std::span<const float> weights, const Draw& draw) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  double left = uniform(draw.seed, draw.position) * total;
  size_t id = 0;
  while (id + 1 < weights.size() && (left -= weights[id]) >= 0) ++id;
  while (weights[id] == 0) --id;  // if rounding has left some over
  return id;
}

void adjust(std::span<float> logits, const Draw& draw) {
  const size_t count = draw.adjusted_ids.size();
  require(draw.repetition.size() == count && draw.bias.size() == count,
          "adjustments differ in length");
  for (size_t i = 0; i < count; ++i) {
    const size_t id = draw.adjusted_ids[i];
    require(id < logits.size(), "an adjusted id is out of range");
    if (logits[id] == -kInfinity) continue;
    const float penalized =
        logits[id] > 0 ? logits[id] / draw.repetition[i] : logits[id] * draw.repetition[i];
    logits[id] = std::min(std::clamp(penalized, -kLargest, kLargest) + draw.bias[i], kLargest);
  }
  if (draw.allowed) {
    for (size_t id = 0; id < logits.size(); ++id) {
      if (id / 32 >= draw.allowed->size() || !((*draw.allowed)[id / 32] >> id % 32 & 1))
        logits[id] = -kInfinity;
    }
  }
  for (size_t id = draw.id_limit.value_or(logits.size()); id < logits.size(); ++id)
    logits[id] = -kInfinity;
}

// Log-probabilities under softmax(logits * sharpness).
void score(const Kernels& kernels, std::span<const float> logits, float sharpness, int top,
           float* weights, Drawn& drawn) {
  const float peak = kernels.maximum(logits.data(), logits.size()), own = logits[drawn.token];
  const double log_total =
      std::log(kernels.exponentiate(logits.data(), peak, sharpness, logits.size(), weights));
  const auto logprob = [&](float logit) -> float { return (logit - peak) * sharpness - log_total; };
  drawn.logprob = logprob(own);
  drawn.rank = 1 + std::ranges::count_if(logits, [own](float logit) { return logit > own; });
  for (const auto& [logit, id] : best_of(logits, top)) drawn.top.emplace_back(id, logprob(logit));
}

}  // namespace

Drawn sample(const Kernels& kernels, std::span<const float> raw, const Draw& draw) {
  const int vocab = raw.size();
  require(!draw.given || (*draw.given >= 0 && *draw.given < vocab), "the given id is out of range");
  Drawn drawn;
  if (!std::isfinite(kernels.maximum(raw.data(), vocab)) || std::ranges::count(raw, -kInfinity)) {
    drawn.failure = "the model's logits are not finite";
    return drawn;
  }
  float* weights = static_cast<float*>(scratch(Scratch::kTask, 2 * sizeof(float) * vocab));
  if (draw.given) {
    drawn.token = *draw.given;
    if (draw.logprobs) score(kernels, raw, 1, *draw.logprobs, weights, drawn);
    return drawn;
  }

  const std::span<float> logits(weights + vocab, vocab);
  std::ranges::copy(raw, logits.begin());
  adjust(logits, draw);
  const float peak = kernels.maximum(logits.data(), vocab);
  if (!std::isfinite(peak)) {
    drawn.failure = "the request's constraints allow no token";
    return drawn;
  }

  float sharpness = 1;
  if (draw.temperature > 0) {
    sharpness = std::clamp(1 / draw.temperature, 1e-30, 1e30);
    const double total = kernels.exponentiate(logits.data(), peak, sharpness, vocab, weights);
    const bool scores_candidates = draw.logprobs && draw.processed_logprobs;
    const bool lists = scores_candidates || has_filter(draw, vocab);
    auto candidates = lists ? filter(logits, weights, total, draw) : std::vector<Candidate>{};
    drawn.token = lists ? pick(candidates, weights, draw) : pick_any({weights, raw.size()}, draw);
    if (scores_candidates) {
      for (Candidate& candidate : candidates) candidate.key = logits[candidate.id];
      std::ranges::fill(logits, -kInfinity);
      for (const auto& [logit, id] : candidates) logits[id] = logit;
    }
  } else {
    drawn.token = std::ranges::find(logits, peak) - logits.begin();
  }
  if (draw.logprobs && draw.processed_logprobs)
    score(kernels, logits, sharpness, *draw.logprobs, weights, drawn);
  else if (draw.logprobs)
    score(kernels, raw, 1, *draw.logprobs, weights, drawn);
  return drawn;
}

}  // namespace halfbyte
