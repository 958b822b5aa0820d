// Moves codes from wherever a file has them into panels.
#pragma once

#include "panel.h"

namespace halfbyte::HALFBYTE_ISA {

// Where one field has a vector's worth of rows.
struct FieldRows {
  I32 bytes;
  U32 shifts;

  void locate(const BitField& field, int first_row, int rows) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t bit = field.row_bits[min(first_row + lane, rows - 1)];
      bytes[lane] = bit / 8, shifts[lane] = bit % 8;
    }
  }
};

// Where one field has a unit's columns. Neighbours that lie in one word share a gather.
struct FieldColumns {
  int32_t bytes[kUnitColumns], shifts[kUnitColumns];

  void locate(const BitField& field, int word_bits, int first_column, int columns) {
    for (int i = 0; i < kUnitColumns; ++i) {
      const int64_t bit = field.column_bits[min(first_column + i, columns - 1)];
      shifts[i] = bit & (word_bits - 1), bytes[i] = (bit - shifts[i]) / 8;
    }
  }
};

HALFBYTE_INLINE void read_field(const BitField& field, const FieldRows& rows,
                                const FieldColumns& columns, int first_bit, U32* steps) {
  const I32 last_word = splat(static_cast<int32_t>(field.bytes - 4));
  const uint32_t mask = (1u << field.width) - 1, flip = field.flip * 0x01010101u;
  U32 words{};
  int32_t loaded = -1;
  for (int step = 0; step < kUnitSteps; ++step) {
    U32 codes{};
    HALFBYTE_UNROLL for (int byte = 0; byte < 4; ++byte) {
      const int i = 4 * step + byte;
      if (columns.bytes[i] != loaded) {
        loaded = columns.bytes[i];
        const I32 wanted = rows.bytes + loaded, within = min(wanted, last_word);
        words = gather(field.data, within) >> (rows.shifts + U32(wanted - within) * 8);
      }
      codes |= (words >> U32(splat(columns.shifts[i])) & mask) << 8 * byte;
    }
    steps[step] |= (codes ^ flip) << first_bit;
  }
}

inline bool pack(const PackTask& task, const PackedMatrix& matrix, int first_panel, int end_panel) {
  constexpr int kPanelsAtOnce = kPackRows / kPanelRows, kMostFields = 8;
  U32 not_numbers{};
  for (int panel = first_panel; panel < end_panel; panel += kPanelsAtOnce) {
    const int vectors = 2 * min(kPanelsAtOnce, end_panel - panel);
    FieldRows rows[kMostFields][2 * kPanelsAtOnce];
    FieldColumns columns[kMostFields];
    for (int f = 0; f < task.field_count; ++f) {
      for (int v = 0; v < vectors; ++v) {
        rows[f][v].locate(task.fields[f], panel * kPanelRows + v * kLanes, matrix.rows);
      }
    }
    for (int unit = 0; unit < matrix.columns / kUnitColumns; ++unit) {
      for (int f = 0; f < task.field_count; ++f) {
        columns[f].locate(task.fields[f], task.word_bits[f], unit * kUnitColumns, task.columns);
      }
      for (int v = 0; v < vectors; ++v) {
        U32 steps[kUnitSteps] = {};
        for (int f = 0, bit = 0; f < task.field_count; bit += task.fields[f++].width) {
          read_field(task.fields[f], rows[f][v], columns[f], bit, steps);
        }
        if (matrix.levels == Levels::kFloat8) {
          for (const U32 codes : steps)
            not_numbers |= ((codes & 0x7f7f7f7f) + 0x01010101) & 0x80808080;
        }
        uint8_t* data = matrix.data + (panel + v / 2) * matrix.panel_bytes;
        with_bits(matrix.bits, [&](auto bits) {
          using Codes = Unit<bits.value>;
          Codes::write(data + int64_t{unit} * Codes::kBytes, v % 2, steps);
        });
      }
    }
  }
  return reduce<uint32_t>(not_numbers, [](auto a, auto b) { return a | b; }) != 0;
}

}  // namespace halfbyte::HALFBYTE_ISA
