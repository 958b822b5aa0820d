#include "linear.h"

#include <algorithm>

namespace halfbyte {
namespace {

bool has_integer_levels(const PackedMatrix& matrix) {
  return matrix.levels == Levels::kUniform ? matrix.bits > 0 : matrix.bits == 4;
}

bool rounds_inputs_alike(const PackedMatrix& a, const PackedMatrix& b) {
  return a.group == b.group && a.level_bits == b.level_bits;
}

void append_panels(const Matrix& matrix, Footprint& footprint) {
  const int first = footprint.items, end = footprint.items += matrix.panels();
  for (const PackedFactor& factor : matrix.packed().factors) {
    const int64_t values = int64_t{factor.entries} * matrix.kernels().panel_rows;
    if (factor.values) footprint.add(factor.values, values * size_of(factor.type), first, end);
  }
  footprint.add(matrix.packed().data, matrix.packed().panel_bytes, first, end);
}

}  // namespace

Linear::Linear(std::vector<std::shared_ptr<const Matrix>> segments, std::vector<float> bias,
               bool exact)
    : segments_(std::move(segments)), bias_(std::move(bias)) {
  require(!segments_.empty() && std::ranges::count(segments_, nullptr) == 0,
          "a segment is missing");
  const Matrix* previous = nullptr;
  for (const auto& segment : segments_) {
    const PackedMatrix& matrix = segment->packed();
    require(matrix.inputs == inputs(), "segments differ in their number of inputs");
    const bool integer = !exact && has_integer_levels(matrix);
    const bool joins = previous && runs_.back().integer == integer &&
                       previous->orders_inputs_like(*segment) &&
                       (!integer || rounds_inputs_alike(previous->packed(), matrix));
    if (!joins) runs_.push_back({{}, integer, outputs_});
    runs_.back().matrices.push_back(previous = segment.get());
    append_panels(*segment, runs_.back().panels);
    outputs_ += matrix.rows;
  }
  require(bias_.empty() || std::ssize(bias_) == outputs_, "the bias does not fit its matrix");
}

void Linear::require_same_kernels(const Device& device) const {
  for (const auto& segment : segments_) {
    require(&segment->kernels() == &device.kernels, "a matrix was packed for other kernels");
  }
}

void Linear::multiply(Device& device, const float* x, int tokens, float* out) const {
  require_same_kernels(device);
  if (tokens == 0) return;
  for (const Run& run : runs_) multiply(device, run, x, tokens, out);
}

void Linear::multiply(Device& device, const Run& run, const float* x, int tokens,
                      float* out) const {
  const Kernels& kernels = device.kernels;
  const PackedMatrix& first = run.matrices[0]->packed();
  const size_t token_bytes = run.integer
                                 ? ceil_div(first.columns, kChunkColumns) * sizeof(QuantizedChunk)
                                 : round_up(first.columns, kFloatChunkColumns) * sizeof(float);
  void* prepared = scratch(Scratch::kInputs, tokens * token_bytes);
  const auto prepare = run.integer ? kernels.quantize_inputs : kernels.arrange_inputs;
  device.pool.for_each(tokens, int64_t{4} * tokens * first.columns, [&](int64_t token) {
    prepare(first, x + token * first.inputs, token, tokens, prepared);
  });

  const auto multiply_panels = run.integer ? kernels.multiply_integers : kernels.multiply_floats;
  const auto multiply_range = [&](int begin, int end) {
    int output = run.first_output;
    for (const Matrix* matrix : run.matrices) {
      const float* bias = bias_.empty() ? nullptr : bias_.data() + output;
      const Product product{&matrix->packed(), prepared, tokens, bias, out + output, outputs_};
      const int from = std::max(begin, 0), to = std::min(end, matrix->panels());
      if (from < to) multiply_panels(product, from, to);
      begin -= matrix->panels(), end -= matrix->panels(), output += matrix->packed().rows;
    }
  };
  const Footprint upcoming = device.products.visit(run.panels, run.successor);
  device.pool.for_ranges(run.panels.items, multiply_range, &upcoming);
}

void Linear::read_rows(Device& device, std::span<const int32_t> rows, float* out) const {
  require_same_kernels(device);
  const PackedMatrix& matrix = segments_[0]->packed();
  for (const int32_t row : rows) require(row >= 0 && row < matrix.rows, "a row is out of range");
  device.pool.for_each(rows.size(), rows.size() * matrix.columns * 32, [&](int64_t i) {
    device.kernels.read_row(matrix, rows[i], out + i * matrix.inputs);
  });
}

}  // namespace halfbyte
