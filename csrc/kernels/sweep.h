// The order in which a matrix product visits weights and tokens, for integers and floats alike.
#pragma once

#include "../memory.h"
#include "panel.h"

namespace halfbyte::HALFBYTE_ISA {

// Calls add_chunk(panel, chunk, first token, tokens, sums) for every chunk in turn, then stores
// the sums. A few tokens stream each panel from end to end, as memory likes it. Many tokens take
// several panels through one chunk of inputs while that chunk is in the cache.
template <class AddChunk>
HALFBYTE_INLINE void sweep(const Product& product, int first_panel, int end_panel, int chunks,
                           const AddChunk& add_chunk) {
  constexpr int kMostTokens = 512;  // their inputs to a chunk and their sums stay in L2
  const int panels_at_once = product.tokens > 24 ? max(4, 64 / kPanelRows) : 1;
  const int tokens_at_once = ceil_div(product.tokens, ceil_div(product.tokens, kMostTokens));
  const size_t sums_bytes = sizeof(PanelRow) * panels_at_once * tokens_at_once;
  auto* sums = static_cast<PanelRow*>(scratch(Scratch::kTask, sums_bytes));

  for (int panel = first_panel; panel < end_panel; panel += panels_at_once) {
    const int panels = min(panels_at_once, end_panel - panel);
    for (int token = 0; token < product.tokens; token += tokens_at_once) {
      const int tokens = min(tokens_at_once, product.tokens - token);
      for (int i = 0; i < panels * tokens; ++i) sums[i] = {};
      for (int chunk = 0; chunk < chunks; ++chunk) {
        for (int p = 0; p < panels; ++p)
          add_chunk(panel + p, chunk, token, tokens, sums + p * tokens);
      }
      for (int t = 0; t < tokens; ++t) {
        float* out = product.out + (token + t) * product.out_stride;
        for (int v = 0; v < 2 * panels; ++v) {
          const int row = panel * kPanelRows + v * kLanes, left = product.matrix->rows - row;
          if (left <= 0) break;
          const F32 sum = sums[v / 2 * tokens + t].halves[v % 2];
          store_some(out + row, left,
                     product.bias ? sum + load_some(product.bias + row, left) : sum);
        }
      }
    }
  }
}

}  // namespace halfbyte::HALFBYTE_ISA
