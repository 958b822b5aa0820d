// Any number of matrix products, each with its own tokens, in one pair of parallel loops: the
// first brings inputs into the kernels' form, and the second multiplies.
#pragma once

#include "linear.h"

namespace halfbyte {

template <class Float>
struct FloatRows {
  Float* data;
  int64_t stride;

  Float* operator[](int64_t row) const { return data + row * stride; }
  FloatRows from(int64_t row) const { return {(*this)[row], stride}; }
};

// Inputs that several tasks pick their rows from, rounded once for all the matrices that take them
// as `segment` does. They last until the thread makes others.
struct SharedInputs {
  SharedInputs(Device& device, const Linear::Segment& segment, const float* x, int tokens);

  const Linear::Segment& segment;
  int tokens;
  uint8_t* data;
};

// out[t] = x[rows[t]] times the weights, plus the bias, for each t below `tokens`.
struct GroupTask {
  const Linear* linear;
  int tokens;
  FloatRows<const float> x;
  const int32_t* rows;  // null for the first `tokens` in order
  FloatRows<float> out;
  const SharedInputs* shared = nullptr;  // made from `x`
};

// Afterwards, idle threads prefetch `upcoming`.
void multiply_groups(Device& device, std::span<const GroupTask> tasks,
                     const Footprint* upcoming = nullptr);

inline const PackedMatrix& packed_for(const Device& device, const Matrix& matrix) {
  require(&matrix.kernels() == &device.kernels, "a matrix was packed for other kernels");
  return matrix.packed();
}

}  // namespace halfbyte
