#include "linear.h"

#include <algorithm>

#include "grouped_product.h"

namespace halfbyte {
namespace {

bool has_integer_levels(const PackedMatrix& matrix) {
  return matrix.levels == Levels::kUniform ? matrix.bits > 0 : matrix.bits == 4;
}

bool rounds_inputs_alike(const PackedMatrix& a, const PackedMatrix& b) {
  return a.group == b.group && a.level_bits == b.level_bits && a.common_zero == b.common_zero;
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

bool Linear::Segment::takes_inputs_like(const Segment& other) const {
  return integer == other.integer && matrix->orders_inputs_like(*other.matrix) &&
         (!integer || rounds_inputs_alike(matrix->packed(), other.matrix->packed()));
}

Linear::Linear(const std::vector<std::shared_ptr<const Matrix>>& matrices, std::vector<float> bias,
               bool exact)
    : bias_(std::move(bias)) {
  require(!matrices.empty() && std::ranges::count(matrices, nullptr) == 0, "a segment is missing");
  for (const auto& matrix : matrices) {
    Segment segment{matrix, outputs_, !exact && has_integer_levels(matrix->packed())};
    segment.reuses_inputs = !segments_.empty() && segment.takes_inputs_like(segments_.back());
    segments_.push_back(segment);
    require(matrix->packed().inputs == inputs(), "segments differ in their number of inputs");
    append_panels(*matrix, panels_);
    outputs_ += matrix->packed().rows;
  }
  require(bias_.empty() || std::ssize(bias_) == outputs_, "the bias does not fit its matrix");
}

void Linear::multiply(Device& device, const float* x, int tokens, float* out) const {
  const GroupTask task{this, tokens, {x, inputs()}, nullptr, {out, outputs_}};
  const Footprint upcoming = device.products.visit(panels_, successor_);
  multiply_groups(device, {&task, 1}, &upcoming);
}

void Linear::read_rows(Device& device, std::span<const int32_t> rows, float* out) const {
  const PackedMatrix& matrix = packed_for(device, *segments_[0].matrix);
  for (const int32_t row : rows) require(row >= 0 && row < matrix.rows, "a row is out of range");
  device.pool.for_each(rows.size(), rows.size() * matrix.columns * 32, [&](int64_t i) {
    device.kernels.read_row(matrix, rows[i], out + i * matrix.inputs);
  });
}

GroupedLinear::GroupedLinear(std::vector<Linear> groups) : groups_(std::move(groups)) {
  require(!groups_.empty(), "a grouped matrix needs a group");
  for (const Linear& group : groups_) {
    require(group.inputs() == inputs() && group.outputs() == outputs(), "groups differ in shape");
  }
}

void GroupedLinear::multiply(Device& device, const float* x, int tokens, float* out) const {
  if (tokens == 0) return;
  const int64_t x_stride = int64_t{groups()} * inputs(), out_stride = int64_t{groups()} * outputs();
  std::vector<GroupTask> tasks;
  for (const Linear& group : groups_) {
    tasks.push_back({&group, tokens, {x, x_stride}, nullptr, {out, out_stride}});
    x += inputs(), out += outputs();
  }
  multiply_groups(device, tasks);
}

}  // namespace halfbyte
