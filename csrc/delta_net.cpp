#include "delta_net.h"

#include <algorithm>

namespace halfbyte {

int64_t state_values(const DeltaNet& net) {
  require(net.key_heads > 0 && net.heads > 0 && net.heads % net.key_heads == 0 && net.key_dim > 0 &&
              net.value_dim > 0 && net.taps > 0 && net.taps <= kMostTaps,
          "the recurrent layer's shape is not valid");
  const int64_t keys = int64_t{net.key_heads} * net.key_dim,
                values = int64_t{net.heads} * net.value_dim;
  return values * net.key_dim + (net.taps - 1) * (2 * keys + values);
}

void run_delta_net(Device& device, const DeltaNet& net, const StateSlots& states,
                   std::span<const int32_t> starts, std::span<const int32_t> slots,
                   const float* qkvz, const float* gates, float* out) {
  require(state_values(net) <= states.stride, "the slots are too small");
  require(!starts.empty() && starts.front() == 0 && std::ranges::is_sorted(starts) &&
              2 * int64_t{starts.back()} == std::ssize(slots),
          "the batch's arrays do not fit each other");
  require(std::ranges::all_of(slots, [&](int32_t slot) { return slot < states.count; }),
          "a slot is out of range");

  const int64_t sequences = std::ssize(starts) - 1, values = net.heads * net.value_dim;
  const int64_t qkvz_width = 2 * (net.key_heads * net.key_dim + values);
  // Head by head, so that every thread has its part of a prompt that comes beside many streams.
  device.pool.for_each(
      net.heads * sequences, 4 * starts.back() * values * net.key_dim, [&](int64_t i) {
        const int32_t first = starts[i % sequences], tokens = starts[i % sequences + 1] - first;
        if (!tokens) return;
        device.kernels.delta_net(
            net, {qkvz + first * qkvz_width, gates + int64_t{first} * 2 * net.heads,
                  out + first * values, &slots[2 * first], tokens, static_cast<int>(i / sequences),
                  states.data, states.stride});
      });
}

}  // namespace halfbyte
