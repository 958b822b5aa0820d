#include "low_rank.h"

#include <algorithm>
#include <numeric>

namespace halfbyte {
namespace {

constexpr int kRunTokens = 12;
constexpr int kStripOutputs = 512;
static_assert(kStripOutputs % kOutputsTogether == 0);

// Copies element (row, column) to to[place(row, column)].
template <class Place>
void scatter(const Strided& from, uint8_t* to, const Place& place) {
  const auto copy = [&]<class Element>(Element* out) {
    const auto* in = static_cast<const Element*>(from.data);
    for (int64_t row = 0; row < from.rows; ++row) {
      for (int64_t column = 0; column < from.columns; ++column)
        out[place(row, column)] = in[row * from.row_stride + column * from.column_stride];
    }
  };
  if (from.type == Type::kFloat16) return copy(reinterpret_cast<uint16_t*>(to));
  copy(reinterpret_cast<float*>(to));
}

// One run of tokens through its adapter's update, and where that ends in the two loops.
struct Job {
  const Update& update;
  UpdateTask task;
  int64_t end_shrink, end_expand;
};

}  // namespace

Update::Update(Device& device, std::span<const UpdateSource> sources) {
  require(!sources.empty(), "an update needs a matrix");
  packed.type = sources[0].a.type, packed.inputs = sources[0].a.columns;
  require(packed.type == Type::kFloat32 || packed.type == Type::kFloat16,
          "an update is float32 or float16");
  const auto zeros = [&](int64_t bytes) {
    return memory_.emplace_back(device.arena.allocate(bytes)).get();
  };
  const int64_t width = round_up(packed.inputs, kInputsTogether), size = size_of(packed.type);
  for (const UpdateSource& source : sources) ranks += round_up(source.a.rows, kRanksTogether);
  uint8_t* all_a = zeros(ranks * width * size);
  packed.a = all_a;

  int first_rank = 0;
  for (const auto& [first_output, a, b, scale, bias, gain] : sources) {
    const int rank = a.rows, count = b.rows, padded = round_up(count, kOutputsTogether);
    require(a.type == packed.type && b.type == packed.type && a.columns == packed.inputs &&
                b.columns == rank && rank > 0 && count > 0 && first_output >= outputs,
            "an update's matrices do not fit each other");
    const auto vector = [&](std::span<const float> values) -> const float* {
      if (values.empty()) return nullptr;
      require(std::ssize(values) == count, "an update's vector does not fit its matrix");
      auto* copy = reinterpret_cast<float*>(zeros(padded * sizeof(float)));
      std::ranges::copy(values, copy);
      return copy;
    };
    scatter(a, all_a + first_rank * width * size, [&](int64_t r, int64_t k) {
      return (r - r % kRanksTogether) * width + (k - k % kInputsTogether) * kRanksTogether +
             r % kRanksTogether * kInputsTogether + k % kInputsTogether;
    });
    uint8_t* own_b = zeros(padded * size * rank);
    scatter(b, own_b, [&](int64_t output, int64_t r) {
      const int64_t within = output % kOutputsTogether;
      return (output - within) * rank + r * kOutputsTogether + within;
    });
    for (int first = 0; first < count; first += kStripOutputs)
      strips.push_back({int(parts.size()), first, std::min(first + kStripOutputs, count)});
    parts.push_back({own_b, vector(bias), vector(gain), first_rank, rank, first_output, scale});
    first_rank += round_up(rank, kRanksTogether), outputs = first_output + count;
  }
}

AdapterRows::AdapterRows(std::span<const int32_t> adapters)
    : tokens(adapters.size()), rows(tokens) {
  std::iota(rows.begin(), rows.end(), 0);
  std::ranges::stable_sort(rows, {}, [&](int row) { return adapters[row]; });
  for (int i = 0; i < tokens; ++i) {
    const int adapter = adapters[rows[i]];
    if (adapter < 0) continue;
    if (runs.empty() || runs.back().adapter != adapter || runs.back().count == kRunTokens)
      runs.push_back({adapter, i, 0});
    ++runs.back().count;
  }
}

void Updates::add(Device& device, const AdapterRows& rows, const float* x, int inputs, float* y,
                  int outputs) const {
  std::vector<const float*> x_rows(rows.tokens);
  std::vector<float*> y_rows(rows.tokens), rank_rows(rows.tokens);
  std::vector<Job> jobs;
  jobs.reserve(rows.runs.size());
  int64_t shrinks = 0, expands = 0, values = 0;
  for (const auto [adapter, first, count] : rows.runs) {
    require(adapter < std::ssize(by_adapter), "there is no such adapter");
    const Update* update = by_adapter[adapter].get();
    if (!update) continue;
    require(update->packed.inputs == inputs && update->outputs <= outputs,
            "an update does not fit its product");
    for (int i = first; i < first + count; ++i) {
      x_rows[i] = x + int64_t{rows.rows[i]} * inputs;
      y_rows[i] = y + int64_t{rows.rows[i]} * outputs;
    }
    shrinks += update->ranks / kRanksTogether, expands += update->strips.size();
    values += count * update->ranks;
    const UpdateTask task{&update->packed, &x_rows[first], &rank_rows[first], &y_rows[first],
                          count};
    jobs.push_back({*update, task, shrinks, expands});
  }
  auto* free = static_cast<float*>(scratch(Scratch::kResults, values * sizeof(float)));
  for (const Job& job : jobs) {
    float** own = &rank_rows[job.task.ranks - rank_rows.data()];
    for (int t = 0; t < job.task.tokens; ++t, free += job.update.ranks) own[t] = free;
  }

  device.pool.for_each(shrinks, values * inputs, [&](int64_t item) {
    const Job& job = *std::ranges::upper_bound(jobs, item, {}, &Job::end_shrink);
    device.kernels.shrink(job.task, job.update.ranks - (job.end_shrink - item) * kRanksTogether);
  });
  device.pool.for_each(expands, values * outputs, [&](int64_t item) {
    const Job& job = *std::ranges::upper_bound(jobs, item, {}, &Job::end_expand);
    const auto [part, first, end] = job.update.strips.end()[item - job.end_expand];
    device.kernels.expand(job.task, job.update.parts[part], first, end);
  });
}

}  // namespace halfbyte
