// AMX's tile instructions in plain C++. It aborts wherever the processor would fault.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "emulated_avx512.h"

namespace emulated_amx {

struct Tile {
  int rows, row_bytes;  // 0 until it is configured
  uint8_t data[16][64];
};

inline thread_local Tile tiles[8];

inline void fault_unless(bool valid) {
  if (!valid) std::abort();
}

inline Tile& configured(int number) {
  fault_unless(tiles[number].rows > 0 && tiles[number].row_bytes % 4 == 0);
  return tiles[number];
}

// Byte 0 is the palette. Each tile has its row's size at 16 + 2 * i, and its rows at 48 + i.
inline void load_config(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
  fault_unless(bytes[0] == 1);
  for (int i = 1; i < 64; ++i) fault_unless(bytes[i] == 0 || i / 16 == 1 || i / 8 == 6);
  for (int i = 0; i < 8; ++i) {
    const int rows = bytes[48 + i], row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8;
    fault_unless(rows <= 16 && row_bytes <= 64 && (rows == 0) == (row_bytes == 0));
    tiles[i] = {rows, row_bytes, {}};
  }
}

inline void load(Tile& tile, const void* from, int64_t stride) {
  for (int r = 0; r < tile.rows; ++r)
    std::memcpy(tile.data[r], static_cast<const char*>(from) + r * stride, tile.row_bytes);
}

inline void store(const Tile& tile, void* to, int64_t stride) {
  for (int r = 0; r < tile.rows; ++r)
    std::memcpy(static_cast<char*>(to) + r * stride, tile.data[r], tile.row_bytes);
}

// c[m][n] += the sum over k and i of signed a[m][4 * k + i] times unsigned b[k][4 * n + i].
inline void add_products(Tile& c, const Tile& a, const Tile& b) {
  fault_unless(&c != &a && &c != &b && &a != &b);
  fault_unless(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows);
  for (int m = 0; m < c.rows; ++m) {
    int32_t sums[16];
    std::memcpy(sums, c.data[m], sizeof sums);
    for (int column = 0; column < a.row_bytes; ++column) {
      for (int n = 0; n < c.row_bytes / 4; ++n)
        sums[n] += static_cast<int8_t>(a.data[m][column]) * b.data[column / 4][4 * n + column % 4];
    }
    std::memcpy(c.data[m], sums, sizeof sums);
  }
}

}  // namespace emulated_amx

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#define HALFBYTE_TILE(number) emulated_amx::configured(number)
#define _tile_loadconfig emulated_amx::load_config
#define _tile_release() std::memset(emulated_amx::tiles, 0, sizeof emulated_amx::tiles)
#define _tile_zero(tile) std::memset(HALFBYTE_TILE(tile).data, 0, sizeof HALFBYTE_TILE(tile).data)
#define _tile_loadd(tile, from, stride) emulated_amx::load(HALFBYTE_TILE(tile), from, stride)
#define _tile_stored(tile, to, stride) emulated_amx::store(HALFBYTE_TILE(tile), to, stride)
#define _tile_dpbsud(c, a, b) \
  emulated_amx::add_products(HALFBYTE_TILE(c), HALFBYTE_TILE(a), HALFBYTE_TILE(b))
