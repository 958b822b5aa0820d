#include "grouped_product.h"

#include <algorithm>
#include <cstring>

namespace halfbyte {
namespace {

constexpr int kCacheLine = 64;
constexpr int kTokensPerRead = 4;  // multiplying so many takes as long as reading the weights

// How a segment's kernel takes its inputs: [chunk][token].
struct InputFormat {
  InputFormat(const Device& device, const Linear::Segment& segment)
      : matrix(packed_for(device, *segment.matrix)),
        chunks(ceil_div(matrix.columns, segment.integer ? kChunkColumns : kFloatChunkColumns)),
        chunk_bytes(segment.integer ? sizeof(QuantizedChunk) : sizeof(float[kFloatChunkColumns])),
        write(segment.integer ? device.kernels.quantize_inputs : device.kernels.arrange_inputs) {}

  int64_t bytes(int tokens) const { return round_up(chunks * chunk_bytes * tokens, kCacheLine); }
  int64_t cost(int tokens) const { return int64_t{4} * tokens * matrix.columns; }

  const PackedMatrix& matrix;
  int64_t chunks, chunk_bytes;
  decltype(Kernels::quantize_inputs) write;
};

// One segment of one task, and where it lies in the two loops.
struct Part {
  const GroupTask& task;
  const Linear::Segment& segment;
  InputFormat format;
  bool copies_inputs;
  int64_t inputs_offset, end_row;
  // A panel counts as several items if it has many tokens, so that equal ranges take equal time.
  int64_t panel_items, first_item, end_item;

  int panels_before(int64_t item) const {
    return ceil_div(std::clamp(item, first_item, end_item) - first_item, panel_items);
  }
};

void write_inputs(const Part& part, int token, uint8_t* to) {
  const SharedInputs* shared = part.task.shared;
  const auto& [matrix, chunks, chunk_bytes, write] = part.format;
  const int64_t row = part.task.rows ? part.task.rows[token] : token;
  if (!part.copies_inputs) return write(matrix, part.task.x[row], token, part.task.tokens, to);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    std::memcpy(to + (chunk * part.task.tokens + token) * chunk_bytes,
                shared->data + (chunk * shared->tokens + row) * chunk_bytes, chunk_bytes);
  }
}

void multiply_panels(const Kernels& kernels, const Part& part, const uint8_t* inputs, int first,
                     int end) {
  const auto& [linear, tokens, x, rows, out, shared] = part.task;
  const Product product{&part.format.matrix,
                        inputs,
                        tokens,
                        linear->bias_of(part.segment),
                        out.data + part.segment.first_output,
                        out.stride};
  (part.segment.integer ? kernels.multiply_integers : kernels.multiply_floats)(product, first, end);
}

}  // namespace

SharedInputs::SharedInputs(Device& device, const Linear::Segment& segment, const float* x,
                           int tokens)
    : segment(segment), tokens(tokens) {
  const InputFormat format(device, segment);
  data = static_cast<uint8_t*>(scratch(Scratch::kSharedInputs, format.bytes(tokens)));
  device.pool.for_each(tokens, format.cost(tokens), [&](int64_t token) {
    format.write(format.matrix, x + token * format.matrix.inputs, token, tokens, data);
  });
}

void multiply_groups(Device& device, std::span<const GroupTask> tasks, const Footprint* upcoming) {
  std::vector<Part> parts;
  parts.reserve(3 * tasks.size());
  int64_t offset = 0, bytes = 0, rows = 0, cost = 0, items = 0;
  for (const GroupTask& task : tasks) {
    if (task.tokens == 0) continue;
    for (const Linear::Segment& segment : task.linear->segments()) {
      const InputFormat format(device, segment);
      bool copies = false;
      if (!segment.reuses_inputs) {
        copies = task.shared && segment.takes_inputs_like(task.shared->segment);
        offset = bytes, bytes += format.bytes(task.tokens), rows += task.tokens;
        cost += format.cost(task.tokens) / (copies ? 8 : 1);
      }
      const int64_t panel_items = 1 + task.tokens / kTokensPerRead, first_item = items;
      items += panel_items * segment.matrix->panels();
      parts.push_back(
          {task, segment, format, copies, offset, rows, panel_items, first_item, items});
    }
  }

  auto* inputs = static_cast<uint8_t*>(scratch(Scratch::kInputs, bytes));
  device.pool.for_each(rows, cost, [&](int64_t row) {
    const Part& part = *std::ranges::upper_bound(parts, row, {}, &Part::end_row);
    write_inputs(part, row - (part.end_row - part.task.tokens), inputs + part.inputs_offset);
  });

  const auto multiply_range = [&](int64_t begin, int64_t end) {
    auto part = std::ranges::upper_bound(parts, begin, {}, &Part::end_item);
    for (; part != parts.end() && part->first_item < end; ++part) {
      const int from = part->panels_before(begin), to = part->panels_before(end);
      if (from < to) multiply_panels(device.kernels, *part, inputs + part->inputs_offset, from, to);
    }
  };
  device.pool.for_ranges(items, multiply_range, upcoming);
}

}  // namespace halfbyte
