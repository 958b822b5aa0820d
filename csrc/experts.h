// A mixture of experts: each token goes through the few feed-forward blocks that its router picks.
#pragma once

#include "linear.h"

namespace halfbyte {

// A token takes the `top` experts by softmax of its router's logits, the lowest among equals.
struct Routing {
  int top;
  bool renormalize = true;  // their weights are divided by their sum
  float scale = 1;          // and then multiplied by this
};

// Each expert is down(activation(gate_up(x) + outliers(large))).
struct Experts {
  const GroupedLinear& gate_up;
  const GroupedLinear& down;
  Routing routing;
  Activation activation = {};
  const GroupedLinear* outliers = nullptr;
  const float* scales = nullptr;  // each multiplies its expert's weight, after routing

  // x [tokens, hidden], logits [tokens, experts] -> out [tokens, hidden]. A token's weighted
  // outputs are added in the order of their experts' numbers. A NaN among its logits makes its row
  // NaN.
  void mix(Device& device, const float* x, const float* logits, const float* large, int tokens,
           float* out) const;
};

}  // namespace halfbyte
