// Adapters' low-rank updates of a product, for a batch in which each token has its own adapter.
#pragma once

#include <span>

#include "device.h"

namespace halfbyte {

// One matrix's outputs become outputs * gain + bias + scale * x a' b'.
struct UpdateSource {
  int first_output;
  Strided a, b;  // [rank][inputs] and [outputs][rank], both float32 or both float16
  float scale;
  std::span<const float> bias, gain;  // either may be empty
};

// One adapter's update of the matrices that share a product.
class Update {
 public:
  // The sources come in the order of their outputs.
  Update(Device& device, std::span<const UpdateSource> sources);

  // Some of a part's outputs: one item of a parallel loop.
  struct Strip {
    int part, first, end;
  };

  PackedUpdate packed{};
  std::vector<UpdatePart> parts;
  std::vector<Strip> strips;
  int ranks = 0;    // of all parts, each rounded up to kRanksTogether
  int outputs = 0;  // up to the last part's last

 private:
  std::vector<std::shared_ptr<uint8_t>> memory_;
};

// A batch's tokens, sorted by adapter into short runs. It serves every product of a step.
struct AdapterRows {
  // A negative number is no adapter.
  explicit AdapterRows(std::span<const int32_t> adapters);

  struct Run {
    int adapter, first, count;  // in `rows`
  };

  int tokens;
  std::vector<int32_t> rows;
  std::vector<Run> runs;
};

// Every adapter's update of one product, by the adapter's number. It is null for one that has none.
struct Updates {
  std::vector<std::shared_ptr<const Update>> by_adapter;

  // x [tokens, inputs], y [tokens, outputs].
  void add(Device& device, const AdapterRows& rows, const float* x, int inputs, float* y,
           int outputs) const;
};

}  // namespace halfbyte
