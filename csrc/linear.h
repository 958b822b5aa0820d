// Matrices that share their inputs, with their outputs side by side.
#pragma once

#include "matrix.h"

namespace halfbyte {

class Linear {
 public:
  struct Segment {
    std::shared_ptr<const Matrix> matrix;
    int first_output;
    bool integer;                // it takes its inputs in 8 bits
    bool reuses_inputs = false;  // it takes them as the segment before it does

    bool takes_inputs_like(const Segment& other) const;
  };

  // With `exact`, inputs stay float32; otherwise integer codes take them in 8 bits.
  Linear(const std::vector<std::shared_ptr<const Matrix>>& matrices, std::vector<float> bias,
         bool exact);

  int inputs() const { return segments_[0].matrix->packed().inputs; }
  int outputs() const { return outputs_; }
  std::span<const Segment> segments() const { return segments_; }
  const float* bias_of(const Segment& segment) const {
    return bias_.empty() ? nullptr : bias_.data() + segment.first_output;
  }

  // out [tokens, outputs] = x [tokens, inputs] times the weights, plus the bias.
  void multiply(Device& device, const float* x, int tokens, float* out) const;

  // out [rows, inputs] = those rows of the first segment.
  void read_rows(Device& device, std::span<const int32_t> rows, float* out) const;

 private:
  std::vector<Segment> segments_;
  std::vector<float> bias_;
  int outputs_ = 0;
  Footprint panels_{};
  std::shared_ptr<Footprint> successor_ = std::make_shared<Footprint>();
};

// Linears of one shape: a layer's experts, or a matrix for each head.
class GroupedLinear {
 public:
  explicit GroupedLinear(std::vector<Linear> groups);

  int groups() const { return groups_.size(); }
  int inputs() const { return groups_[0].inputs(); }
  int outputs() const { return groups_[0].outputs(); }
  const Linear& operator[](int group) const { return groups_[group]; }

  // x [tokens, groups, inputs] -> out [tokens, groups, outputs], each through its own group.
  void multiply(Device& device, const float* x, int tokens, float* out) const;

 private:
  std::vector<Linear> groups_;
};

}  // namespace halfbyte
