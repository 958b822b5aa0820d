// The order in which a matrix product visits weights and tokens, for integers and floats alike.
#pragma once

#include "../memory.h"
#include "panel.h"

namespace halfbyte::HALFBYTE_ISA {

// Where the sums of a few panels and tokens go. Each token's are a few cache lines of their own,
// which no processor foresees, and which another core may have read last.
struct Outputs {
  static constexpr int kTokensAhead = 6;

  float* out;
  int64_t stride;
  const float* bias;
  int rows, tokens;

  HALFBYTE_INLINE void prefetch(int token) const {
    if (token >= tokens) return;
    const float* first = out + token * stride;
    for (int row = 0; row < rows; row += kCacheLine / sizeof(float))
      __builtin_prefetch(first + row, 1);
    __builtin_prefetch(first + rows - 1, 1);
  }

  // `sums` is [panel][token].
  HALFBYTE_INLINE void write(const PanelRow* sums) const {
    for (int t = 0; t < tokens; ++t) {
      prefetch(t + kTokensAhead);
      const PanelRow* from = sums + t;
      for (int first = 0; first < rows; first += kPanelRows, from += tokens) {
        HALFBYTE_UNROLL for (int h = 0; h < 2; ++h) {
          const int row = first + h * kLanes;
          if (row >= rows) break;
          const F32 sum = from->halves[h];
          store_some(out + t * stride + row, rows - row,
                     bias ? sum + load_some(bias + row, rows - row) : sum);
        }
      }
    }
  }
};

constexpr int panels_at_once(int tokens) { return tokens > 24 ? max(4, 64 / kPanelRows) : 1; }

// Calls add_chunk(panel, chunk, first token, tokens, sums) for every chunk in turn, then stores
// the sums. A few tokens stream each panel from end to end, as memory likes it. Many tokens take
// several panels through one chunk of inputs while that chunk is in the cache.
template <class AddChunk>
HALFBYTE_INLINE void sweep(const Product& product, int first_panel, int end_panel, int chunks,
                           const AddChunk& add_chunk) {
  constexpr int kMostTokens = 512;  // their inputs to a chunk and their sums stay in L2
  const int most_panels = panels_at_once(product.tokens);
  const int tokens_at_once = ceil_div(product.tokens, ceil_div(product.tokens, kMostTokens));
  const size_t sums_bytes = sizeof(PanelRow) * most_panels * tokens_at_once;
  auto* sums = static_cast<PanelRow*>(scratch(Scratch::kTask, sums_bytes));

  for (int panel = first_panel; panel < end_panel; panel += most_panels) {
    const int panels = min(most_panels, end_panel - panel), row = panel * kPanelRows;
    for (int token = 0; token < product.tokens; token += tokens_at_once) {
      const int tokens = min(tokens_at_once, product.tokens - token);
      const Outputs outputs{product.out + token * product.out_stride + row, product.out_stride,
                            product.bias ? product.bias + row : nullptr,
                            min(panels * kPanelRows, product.matrix->rows - row), tokens};
      for (int t = 0; t < min(Outputs::kTokensAhead, tokens); ++t) outputs.prefetch(t);
      for (int i = 0; i < panels * tokens; ++i) {
        F32 zero{};
        keep_in_order(zero);  // or this becomes a call to memset, which is slow for one token
        sums[i] = {zero, zero};
      }
      for (int chunk = 0; chunk < chunks; ++chunk) {
        for (int p = 0; p < panels; ++p)
          add_chunk(panel + p, chunk, token, tokens, sums + p * tokens);
      }
      outputs.write(sums);
    }
  }
}

}  // namespace halfbyte::HALFBYTE_ISA
