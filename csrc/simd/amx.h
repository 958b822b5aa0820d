// AVX-512 with VNNI, and the tile unit of AMX.
#pragma once

#define HALFBYTE_AMX
#include "avx512_vnni.h"

namespace halfbyte::HALFBYTE_ISA {

constexpr int kAmxTokens = 16;

// GCC's tile intrinsics do not tell the compiler which memory they read and write.
HALFBYTE_INLINE void memory_barrier(const void* used) { asm volatile("" : : "r"(used) : "memory"); }

// Shapes this thread's tiles for blocks of so many columns, for as long as it lives. Tiles 0 to 3
// hold sums, 4 and 5 inputs, and 6 and 7 codes.
struct TileShapes {
  TileShapes(int tokens, int block_columns) : used(tokens >= kAmxTokens) {
    if (!used) return;
    struct alignas(64) {
      uint8_t palette = 1, start_row = 0, reserved[14] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    static_assert(sizeof config == 64);
    for (int tile = 0; tile < 8; ++tile) {
      config.rows[tile] = tile < 6 ? kAmxTokens : block_columns / 4;
      config.row_bytes[tile] = tile == 4 || tile == 5 ? block_columns : kVectorBytes;
    }
    memory_barrier(&config);
    _tile_loadconfig(&config);
    memory_barrier(&config);
  }
  TileShapes(const TileShapes&) = delete;
  ~TileShapes() {
    if (used) _tile_release();
  }

  const bool used;
};

// dots[token][half] = one block of each token's inputs times `codes`, which is [step][half].
// Tiles are not renamed as vector registers are, so even and odd blocks take turns in two sets.
HALFBYTE_INLINE void tile_dots(bool odd, const int8_t* inputs, int64_t input_stride,
                               const U32* codes, Dot (*dots)[2]) {
  constexpr int64_t kStride = 2 * kVectorBytes;
#define HALFBYTE_TILE_DOTS(low, high, x) \
  _tile_loadd(x, inputs, input_stride);  \
  _tile_zero(low);                       \
  _tile_zero(high);                      \
  _tile_dpbsud(low, x, 6);               \
  _tile_dpbsud(high, x, 7);              \
  _tile_stored(low, dots[0], kStride);   \
  _tile_stored(high, dots[0] + 1, kStride)

  memory_barrier(codes);
  _tile_loadd(6, codes, kStride);
  _tile_loadd(7, codes + 1, kStride);
  if (odd) {
    HALFBYTE_TILE_DOTS(2, 3, 5);
  } else {
    HALFBYTE_TILE_DOTS(0, 1, 4);
  }
  memory_barrier(dots);
#undef HALFBYTE_TILE_DOTS
}

}  // namespace halfbyte::HALFBYTE_ISA
