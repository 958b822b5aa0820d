#include "cache.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace halfbyte {
namespace {

// Queries that take one pass over the keys together. Their scores and outputs must stay in L2.
constexpr int kTaskRows = 96;

CacheLayer layout_of(int layers, Heads heads, int entry_bytes) {
  require(
      layers > 0 && heads.dim > 0 && heads.kv > 0 && heads.query > 0 && heads.query % heads.kv == 0,
      "the cache's shape is not valid");
  require(entry_bytes == 1 || entry_bytes == 2 || entry_bytes == 4, "no such type of entry");
  const int padded_dim = round_up(heads.dim, 32);
  const int64_t token_bytes = int64_t{heads.dim + padded_dim} * entry_bytes + 2 * sizeof(float);
  const int64_t head_bytes = kBlockTokens * token_bytes;
  return {nullptr, head_bytes * heads.kv * layers, head_bytes, entry_bytes, padded_dim, heads};
}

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
  const int window = how.window ? how.window : INT32_MAX;
  check(batch, window);
  CacheLayer cache = layout_;
  const Heads heads = cache.heads;
  cache.data = pages_.data() + layer * heads.kv * cache.head_bytes;
  const int64_t qkv_width = (heads.query + 2 * heads.kv * how.stores) * heads.dim,
                out_width = heads.query * heads.dim;
  const int sequences = batch.starts.size() - 1, tokens = batch.positions.size();
  const float scale = how.scale ? how.scale : 1 / std::sqrt(static_cast<float>(heads.dim));

  const int stored = how.stores ? tokens : 0;
  device.pool.for_each(stored, int64_t{16} * stored * heads.kv * heads.dim, [&](int64_t token) {
    const int64_t s = std::ranges::upper_bound(batch.starts, token) - batch.starts.begin() - 1;
    const int position = batch.positions[token];
    const int block = batch.block_tables[s * batch.table_width + position / kBlockTokens];
    device.kernels.store_token(cache, qkv + token * qkv_width, block, position % kBlockTokens);
  });

  // The query heads of one KV head read it together, unless that would leave threads idle.
  const int sharing = heads.query / heads.kv;
  const int splits = std::clamp(device.pool.threads() / std::max(1, tokens * heads.kv), 1, sharing);
  const int task_heads = ceil_div(sharing, splits),
            task_tokens = std::max(1, kTaskRows / task_heads);
  std::vector<AttentionTask> tasks;
  int64_t cost = 0;
  for (int kv_head = 0; kv_head < heads.kv; ++kv_head) {
    for (int s = 0; s < sequences; ++s) {
      const int end = batch.starts[s + 1];
      for (int token = batch.starts[s]; token < end; token += task_tokens) {
        for (int head = 0; head < sharing; head += task_heads) {
          const AttentionTask& task = tasks.emplace_back(
              AttentionTask{qkv + token * qkv_width, out + token * out_width, qkv_width,
                            &batch.block_tables[s * batch.table_width], batch.positions[token],
                            std::min(task_tokens, end - token), kv_head * sharing + head,
                            std::min(task_heads, sharing - head), window, scale, how.sinks,
                            how.causal ? 0 : batch.positions[end - 1] + 1});
          cost += int64_t{task.position + task.tokens} * task.tokens * task.head_count * heads.dim;
        }
      }
    }
  }
  device.pool.for_each(tasks.size(), cost,
                       [&](int64_t i) { device.kernels.attend(cache, tasks[i]); });
}

}  // namespace halfbyte
