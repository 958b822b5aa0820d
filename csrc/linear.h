// Matrices that share their inputs, with their outputs side by side.
#pragma once

#include "matrix.h"

namespace halfbyte {

class Linear {
 public:
  // With `exact`, inputs stay float32; otherwise integer codes take them in 8 bits.
  Linear(std::vector<std::shared_ptr<const Matrix>> segments, std::vector<float> bias, bool exact);

  int inputs() const { return segments_[0]->packed().inputs; }
  int outputs() const { return outputs_; }

  // out [tokens, outputs] = x [tokens, inputs] times the weights, plus the bias.
  void multiply(Device& device, const float* x, int tokens, float* out) const;

  // out [rows, inputs] = those rows of the first segment.
  void read_rows(Device& device, std::span<const int32_t> rows, float* out) const;

 private:
  // Consecutive segments that can use the same prepared inputs, and so run in one loop.
  struct Run {
    std::vector<const Matrix*> matrices;
    bool integer;
    int first_output;
    Footprint panels{};
    std::shared_ptr<Footprint> successor = std::make_shared<Footprint>();
  };

  void multiply(Device& device, const Run& run, const float* x, int tokens, float* out) const;
  void require_same_kernels(const Device& device) const;

  std::vector<std::shared_ptr<const Matrix>> segments_;
  std::vector<float> bias_;
  std::vector<Run> runs_;
  int outputs_ = 0;
};

}  // namespace halfbyte
