#include "experts.h"

#include <algorithm>
#include <numeric>

#include "grouped_product.h"

namespace halfbyte {
namespace {

// A row is one token's way through one expert. So many are computed at once, which bounds the
// scratch memory and keeps it in the cache.
constexpr int kWaveRows = 512;

struct Choice {
  int32_t expert;
  float weight;
  int32_t row;
};

// Writes one token's choices, in the order of their experts' numbers.
void route(const Kernels& kernels, const Routing& routing, const float* logits, int experts,
           std::span<Choice> chosen) {
  for (int expert = 0; expert < experts; ++expert) {  // an insertion sort, which survives NaN
    int place = std::min(expert, routing.top);
    for (; place > 0 && logits[expert] > logits[chosen[place - 1].expert]; --place) {
      if (place < routing.top) chosen[place] = chosen[place - 1];
    }
    if (place < routing.top) chosen[place].expert = expert;
  }
  std::ranges::sort(chosen, {}, &Choice::expert);

  auto* odds = static_cast<float*>(scratch(Scratch::kTask, experts * sizeof(float)));
  double total = kernels.exponentiate(logits, kernels.maximum(logits, experts), 1, experts, odds);
  if (routing.renormalize) {
    total *= 0;  // keeps NaN
    for (const Choice& choice : chosen) total += odds[choice.expert];
  }
  for (Choice& choice : chosen) choice.weight = odds[choice.expert] / total * routing.scale;
}

// Every token's choices, as rows that are sorted by expert.
struct Assignment {
  Assignment(Device& device, const Routing& routing, const float* logits, int tokens, int experts)
      : top(routing.top), choices(tokens * top), token_of(choices.size()), starts(experts + 1) {
    device.pool.for_each(tokens, int64_t{32} * tokens * experts, [&](int64_t token) {
      route(device.kernels, routing, logits + token * experts, experts, choices_of(token));
    });
    for (const Choice& choice : choices) ++starts[choice.expert];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int i = rows() - 1; i >= 0; --i) {
      choices[i].row = --starts[choices[i].expert];
      token_of[choices[i].row] = i / top;
    }
  }

  int rows() const { return choices.size(); }
  std::span<Choice> choices_of(int token) { return std::span(choices).subspan(token * top, top); }

  // A wave ends with an expert's last row if it can, so that each expert is read once.
  int end_of_wave(int first) const {
    const int end = *--std::ranges::upper_bound(starts, first + kWaveRows);
    return end > first ? end : first + kWaveRows;
  }

  int top;
  std::vector<Choice> choices;    // [token][top]
  std::vector<int32_t> token_of;  // [row]
  std::vector<int> starts;        // each expert's first row
};

FloatRows<float> scratch_rows(Scratch use, int64_t rows, int64_t width) {
  // An odd number of cache lines, so that a column's lines do not all fall in one set of the cache.
  const int64_t stride = round_up(width, 16) | 16;
  return {static_cast<float*>(scratch(use, rows * stride * sizeof(float))), stride};
}

}  // namespace

void Experts::mix(Device& device, const float* x, const float* logits, const float* large,
                  int tokens, float* out) const {
  const int experts = gate_up.groups(), inner = down.inputs(), width = down.outputs();
  require(down.groups() == experts && gate_up.outputs() == 2 * inner,
          "the experts' matrices do not fit each other");
  require(!outliers || (outliers->groups() == experts && outliers->outputs() == 2 * inner),
          "the outliers' columns do not fit their experts");
  require(routing.top > 0 && routing.top <= experts, "a token cannot take that many experts");
  require(int64_t{tokens} * routing.top < INT32_MAX - kWaveRows, "there are too many tokens");

  Assignment assignment(device, routing, logits, tokens, experts);
  const SharedInputs shared(device, gate_up[0].segments()[0], x, tokens);
  const int most_rows = std::min(assignment.rows(), kWaveRows);
  const FloatRows<float> gates = scratch_rows(Scratch::kGates, most_rows, 2 * inner);
  const FloatRows<float> results =
      scratch_rows(Scratch::kResults, most_rows, std::max(width, outliers ? 2 * inner : 0));

  std::vector<GroupTask> ups, downs;
  for (int first = 0, end; first < assignment.rows(); first = end) {
    end = assignment.end_of_wave(first);
    const int64_t rows = end - first;
    ups.clear(), downs.clear();
    for (int e = 0; e < experts; ++e) {
      const int start = std::max(assignment.starts[e], first), row = start - first;
      const int count = std::min(assignment.starts[e + 1], end) - start;
      if (count <= 0) continue;
      const int32_t* own = &assignment.token_of[start];
      ups.push_back({&gate_up[e], count, {x, gate_up.inputs()}, own, gates.from(row), &shared});
      if (outliers)
        ups.push_back(
            {&(*outliers)[e], count, {large, outliers->inputs()}, own, results.from(row)});
      downs.push_back({&down[e], count, {gates[row], gates.stride}, nullptr, results.from(row)});
    }

    multiply_groups(device, ups);
    device.pool.for_each(rows, 4 * rows * inner, [&](int64_t row) {
      if (outliers) device.kernels.add(gates[row], results[row], 2 * inner);
      device.kernels.activate(activation, gates[row], gates[row] + inner, inner, gates[row]);
    });
    multiply_groups(device, downs);
    device.pool.for_each(tokens, rows * width, [&](int64_t token) {
      float* sum = out + token * width;
      if (first == 0) std::fill_n(sum, width, 0.0f);
      for (const auto [expert, weight, row] : assignment.choices_of(token)) {
        if (row < first || row >= end) continue;
        const float* result = results[row - first];
        const float share = scales ? weight * scales[expert] : weight;
        for (int i = 0; i < width; ++i) sum[i] += share * result[i];
      }
    });
  }
}

}  // namespace halfbyte
