#include "cache.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

namespace halfbyte {
namespace {

// Queries that take one pass over the keys together. Their scores and outputs must stay in L2.
constexpr int kTaskRows = 96;
constexpr int kReadingRows = 6;  // reading and converting the keys costs as much as so many queries
constexpr int kTasksPerThread = 4;          // with more, waiting for the last one costs little
constexpr int64_t kMostPartials = 8 << 20;  // floats

CacheLayer layout_of(int layers, Heads heads, int entry_bytes) {
  require(
      layers > 0 && heads.dim > 0 && heads.kv > 0 && heads.query > 0 && heads.query % heads.kv == 0,
      "the cache's shape is not valid");
  require(entry_bytes == 1 || entry_bytes == 2 || entry_bytes == 4, "no such type of entry");
  require(!heads.latent || (heads.latent > 0 && heads.latent < heads.dim && heads.kv == 1),
          "a latent is a part of the only key");
  const int padded_dim = heads.latent ? 0 : round_up(heads.dim, 32);
  const int64_t token_bytes = int64_t{heads.dim + padded_dim} * entry_bytes + 2 * sizeof(float);
  const int64_t head_bytes = kBlockTokens * token_bytes;
  return {nullptr, head_bytes * heads.kv * layers, head_bytes, entry_bytes, padded_dim, heads};
}

// Cuts a batch's attention into tasks that keep every thread busy. No cut changes a bit.
class Schedule {
 public:
  Schedule(Heads heads, int threads) : heads_(heads), threads_(threads) {}

  // Adds a run of tokens, with all the query heads of one KV head: they read it together.
  void add(const AttentionTask& run) {
    const int pieces = ceil_div(run.tokens, std::max(1, kTaskRows / run.head_count));
    cut(run, pieces, 1, [&](const AttentionTask& tile) {
      tiles_.push_back(tile);
      cost_ += cost_of(tile);
    });
  }

  void run(Device& device, const CacheLayer& cache) {
    for (const AttentionTask& tile : tiles_) share_out(tile);
    const auto attend = heads_.latent ? device.kernels.attend_latent : device.kernels.attend;
    for (const auto* tasks : {&tasks_, &joins_}) {
      if (tasks->empty()) continue;
      device.pool.for_each(tasks->size(), cost_ * heads_.dim,
                           [&](int64_t i) { attend(cache, (*tasks)[i]); });
    }
  }

 private:
  static int rows_of(const AttentionTask& task) { return task.tokens * task.head_count; }

  static int64_t cost_of(const AttentionTask& task) {
    const int keys = std::max(task.position + task.tokens, task.shared_end);
    return int64_t{std::min(keys, task.window)} * (kReadingRows + rows_of(task));
  }

  // Calls take(part) for near-equal parts of a task's tokens and heads.
  template <class Take>
  void cut(const AttentionTask& whole, int token_parts, int head_parts, const Take& take) const {
    for (int t = 0; t < token_parts; ++t) {
      const int64_t first = int64_t{whole.tokens} * t / token_parts;
      AttentionTask part = whole;
      part.qkv += first * whole.qkv_width, part.out += first * output_width(heads_);
      part.position += first, part.scales += first;
      part.tokens = int64_t{whole.tokens} * (t + 1) / token_parts - first;
      for (int h = 0; h < head_parts; ++h) {
        const int head = whole.head_count * h / head_parts;
        part.first_head = whole.first_head + head;
        part.head_count = whole.head_count * (h + 1) / head_parts - head;
        take(part);
      }
    }
  }

  // Returns the parts of its tokens and heads with which `alike` such tasks would end soonest.
  std::pair<int, int> best_cut(const AttentionTask& task, int64_t alike) const {
    std::pair best{1, 1};
    int64_t least = INT64_MAX;
    for (int parts = 1; parts <= rows_of(task) && parts * alike <= kTasksPerThread * threads_;
         ++parts) {
      const int tokens = std::min(parts, task.tokens), heads = parts / tokens;
      const int rows = ceil_div(task.tokens, tokens) * ceil_div(task.head_count, heads);
      const int64_t time = ceil_div(alike * tokens * heads, threads_) * (kReadingRows + rows);
      if (time < least) least = time, best = {tokens, heads};
    }
    return best;
  }

  // Gives a tile to several threads if the others would wait for it. They divide its context if
  // it has a latent, and then each key is still read once; or else its queries.
  void share_out(const AttentionTask& tile) {
    const int64_t alike = cost_ / cost_of(tile);
    int segments = 1;
    if (heads_.latent && threads_ > 1 && alike < kTasksPerThread * threads_) {
      while (segment_start(segments) < tile.position + tile.tokens) ++segments;
      if (partials_used_ + partials_of(tile, segments) > kMostPartials) segments = 1;
    }
    const auto [token_parts, head_parts] = best_cut(tile, alike * segments);
    cut(tile, token_parts, head_parts, [&](AttentionTask task) {
      if (segments == 1) return tasks_.push_back(task);
      task.partials =
          static_cast<float*>(scratch(Scratch::kResults, kMostPartials * sizeof(float)));
      task.partials += std::exchange(partials_used_, partials_used_ + partials_of(task, segments));
      joins_.push_back(task);
      for (task.segment = 0; task.segment < segments; ++task.segment) tasks_.push_back(task);
    });
  }

  int64_t partials_of(const AttentionTask& task, int segments) const {
    return int64_t{segments} * rows_of(task) * partial_width(heads_);
  }

  Heads heads_;
  int threads_;
  int64_t cost_ = 0, partials_used_ = 0;
  std::vector<AttentionTask> tiles_, tasks_, joins_;
};

}  // namespace

Cache::Cache(int layers, Heads heads, int blocks, int entry_bytes)
    : layout_(layout_of(layers, heads, entry_bytes)),
      layers_(layers),
      blocks_(blocks),
      pages_(std::max(blocks, 0) * layout_.block_bytes, Pages::kSmall) {}

int64_t Cache::block_bytes(int layers, Heads heads, int entry_bytes) {
  return layout_of(layers, heads, entry_bytes).block_bytes;
}

void Cache::release(int block) {
  require(block >= 0 && block < blocks_, "a block is out of range");
  pages_.release(block * layout_.block_bytes, layout_.block_bytes);
}

void Cache::copy(int source, int target) {
  require(std::min(source, target) >= 0 && std::max(source, target) < blocks_,
          "a block is out of range");
  const int64_t bytes = layout_.block_bytes;
  std::memmove(pages_.data() + target * bytes, pages_.data() + source * bytes, bytes);
}

void Cache::check(const Batch& batch, int window) const {
  const int64_t sequences = std::ssize(batch.starts) - 1;
  require(sequences >= 0 && batch.starts.front() == 0 && std::ranges::is_sorted(batch.starts) &&
              batch.starts.back() == std::ssize(batch.positions) &&
              std::ssize(batch.block_tables) == sequences * batch.table_width,
          "the batch's arrays do not fit each other");
  require(batch.spans.size() % 2 == 0 && std::ranges::is_sorted(batch.spans),
          "the spans are out of order");
  for (size_t i = 0; i < batch.spans.size(); i += 2) {
    const auto next_run = std::ranges::upper_bound(batch.starts, batch.spans[i]);
    require(
        batch.spans[i] >= 0 && next_run != batch.starts.end() && batch.spans[i + 1] <= *next_run,
        "a span does not lie within one run");
  }
  for (int64_t s = 0; s < sequences; ++s) {
    const auto run =
        batch.positions.subspan(batch.starts[s], batch.starts[s + 1] - batch.starts[s]);
    if (run.empty()) continue;
    const auto has_gap = [](int64_t a, int64_t b) { return b != a + 1; };
    require(run.front() >= 0 && run.back() / kBlockTokens < batch.table_width &&
                std::ranges::adjacent_find(run, has_gap) == run.end(),
            "a sequence's positions are not consecutive, or lie past its blocks");
    for (int b = std::max(0, run.front() - window + 1) / kBlockTokens;
         b <= run.back() / kBlockTokens; ++b) {
      const int32_t block = batch.block_tables[s * batch.table_width + b];
      require(block >= 0 && block < blocks_, "a block is out of range");
    }
  }
}

void Cache::attend(Device& device, int layer, const Batch& batch, const Attention& how,
                   const float* qkv, float* out) {
  require(layer >= 0 && layer < layers_ && how.window >= 0, "no such layer or window");
  require(how.query_scaling.length > 0, "the queries' scaling has no length");
  require(!layout_.heads.latent || (batch.spans.empty() && how.stores),
          "a latent is one causal layer's");
  const int window = how.window ? how.window : INT32_MAX;
  check(batch, window);
  CacheLayer cache = layout_;
  const Heads heads = cache.heads;
  cache.data = pages_.data() + layer * heads.kv * cache.head_bytes;
  const int64_t qkv_width = how.stores ? row_width(heads) : heads.query * heads.dim;
  const int sequences = batch.starts.size() - 1, tokens = batch.positions.size();

  const auto store = heads.latent ? device.kernels.store_latent : device.kernels.store_token;
  const int stored = how.stores ? tokens : 0;
  device.pool.for_each(stored, int64_t{16} * stored * heads.kv * heads.dim, [&](int64_t token) {
    const int64_t s = std::ranges::upper_bound(batch.starts, token) - batch.starts.begin() - 1;
    const int position = batch.positions[token];
    const int block = batch.block_tables[s * batch.table_width + position / kBlockTokens];
    store(cache, qkv + token * qkv_width, block, position % kBlockTokens);
  });

  const auto [beta, length] = how.query_scaling;
  std::vector<float> scales(tokens, how.scale ? how.scale : 1 / std::sqrt(float(heads.dim)));
  for (int t = 0; beta && t < tokens; ++t)
    scales[t] *= 1 + beta * std::log1p(batch.positions[t] / length);

  Schedule schedule(heads, device.pool.threads());
  const int sharing = heads.query / heads.kv;
  for (int kv_head = 0; kv_head < heads.kv; ++kv_head) {
    for (int s = 0; s < sequences; ++s) {
      // A run is cut at the edges of its spans. After an odd number of edges, a token is in one.
      for (int token = batch.starts[s], end; token < batch.starts[s + 1]; token = end) {
        const size_t edges = std::ranges::upper_bound(batch.spans, token) - batch.spans.begin();
        end =
            std::min(batch.starts[s + 1], edges < batch.spans.size() ? batch.spans[edges] : tokens);
        schedule.add({qkv + token * qkv_width, out + token * output_width(heads), qkv_width,
                      &batch.block_tables[s * batch.table_width], batch.positions[token],
                      end - token, kv_head * sharing, sharing, window, &scales[token], how.sinks,
                      edges % 2 ? batch.positions[end - 1] + 1 : 0});
      }
    }
  }
  schedule.run(device, cache);
}

}  // namespace halfbyte
