// A gated delta net layer over a batch, whose runs begin and end in slots of recurrent state.
#pragma once

#include <span>

#include "device.h"

namespace halfbyte {

struct StateSlots {
  float* data;
  int64_t count, stride;  // in floats
};

// How many floats of a slot the layer uses.
int64_t state_values(const DeltaNet& net);

// starts is [sequences + 1], and slots [tokens][read, write]. DeltaTask has the other shapes.
void run_delta_net(Device& device, const DeltaNet& net, const StateSlots& states,
                   std::span<const int32_t> starts, std::span<const int32_t> slots,
                   const float* qkvz, const float* gates, float* out);

}  // namespace halfbyte
