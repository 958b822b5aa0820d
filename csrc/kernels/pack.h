// Moves codes from wherever a file has them into panels.
#pragma once

#include "codebook.h"

namespace halfbyte::HALFBYTE_ISA {

constexpr int kMostFields = 8;

// Where one field has a vector's worth of rows.
struct FieldRows {
  enum Spread { kOneWordEach, kWithinTwoWords, kScattered };

  int64_t first_byte;
  I32 bytes;  // past that
  U32 shifts;
  int32_t last_byte;  // likewise
  Spread spread;

  void locate(const BitField& field, int first_row, int rows) {
    const auto bit_of = [&](int lane) { return field.row_bits[min(first_row + lane, rows - 1)]; };
    first_byte = bit_of(0) / 8;
    for (int lane = 1; lane < kLanes; ++lane) first_byte = min(first_byte, bit_of(lane) / 8);
    for (int lane = 0; lane < kLanes; ++lane)
      bytes[lane] = bit_of(lane) / 8 - first_byte, shifts[lane] = bit_of(lane) % 8;
    last_byte = reduce<int32_t>(bytes, [](auto a, auto b) { return max(a, b); });
    const bool in_order = !any(bytes != 4 * lane_numbers());
    spread = in_order ? kOneWordEach : last_byte < 8 ? kWithinTwoWords : kScattered;
  }

  // Every row's copy of each word. Gather instructions are slower than plain loads on many
  // processors, so only the very end of the data uses them.
  HALFBYTE_INLINE void read(const BitField& field, const UnitWords& unit, U32* words) const {
    const uint8_t* first = field.data + first_byte;
    if (first_byte + last_byte + unit.last_byte + 8 > field.bytes) {
      for (int w = 0; w < unit.count; ++w) {
        const I32 wanted = bytes + unit.bytes[w];
        const I32 within = min(wanted, splat(static_cast<int32_t>(field.bytes - 4 - first_byte)));
        words[w] = gather(first, within) >> (shifts + U32(wanted - within) * 8);
      }
    } else if (spread == kOneWordEach) {
      for (int w = 0; w < unit.count; ++w) words[w] = load<U32>(first + unit.bytes[w]) >> shifts;
    } else if (spread == kWithinTwoWords && unit.one_code_a_word) {
      for (int w = 0; w < unit.count; ++w) {
        const uint8_t* pair = first + unit.bytes[w];
        const I32 word = bytes < 4 ? splat(load<int32_t>(pair)) : splat(load<int32_t>(pair + 4));
        words[w] = U32(word) >> (shifts + U32(bytes & 3) * 8);
      }
    } else {
      for (int w = 0; w < unit.count; ++w) {
        const uint8_t* word = first + unit.bytes[w];
        uint32_t lanes[kLanes];
        HALFBYTE_UNROLL for (int i = 0; i < kLanes; ++i) lanes[i] = load<uint32_t>(word + bytes[i]);
        words[w] = load<U32>(lanes) >> shifts;
      }
    }
  }

  // No hardware prefetcher follows either kind of layout: one that keeps a column together takes
  // a new page for each word, and one that keeps a row together has too many rows in flight.
  HALFBYTE_INLINE void prefetch_ahead(const BitField& field, const UnitWords* unit,
                                      int index) const {
    if (spread != kScattered) {
      for (int w = 0; w < unit[1].count; ++w) prefetch(field.data, first_byte + unit[1].bytes[w]);
      return;
    }
    // A share of the next panel's rows, which usually follow these.
    const int64_t row_bytes = last_byte / (kLanes - 1);
    const int64_t share = kLanes * int64_t{field.unit_bytes};
    for (int64_t at = 0; at < share; at += kCacheLine) {
      prefetch(field.data, first_byte + kPanelRows * row_bytes + index * share + at);
    }
  }
};

HALFBYTE_INLINE void read_field(const BitField& field, const FieldRows& rows, const UnitWords& unit,
                                int first_bit, U32* steps) {
  U32 words[kUnitColumns];
  rows.read(field, unit, words);
  const auto column = [&](int i) { return words[unit.word_of[i]] >> U32(splat(unit.shifts[i])); };
  const uint32_t mask = (1u << field.width) - 1, flip = field.flip * 0x01010101u;
  for (int step = 0; step < kUnitSteps; ++step) {
    U32 codes{};
    if (unit.steps_are_words) {
      codes = column(4 * step) & mask * 0x01010101u;
    } else {
      HALFBYTE_UNROLL for (int i = 0; i < 4; ++i) codes |= (column(4 * step + i) & mask) << 8 * i;
    }
    steps[step] |= (codes ^ flip) << first_bit;
  }
}

// Stores a unit of half a panel as [column][row].
HALFBYTE_INLINE void write_by_column(uint8_t* to, const U32 (&steps)[kUnitSteps]) {
  using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
  for (const U32 codes : steps) {
    uint8_t columns[4][kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 4; ++i) columns[i][lane] = Bytes(codes)[4 * lane + i];
    }
    for (int i = 0; i < 4; ++i, to += kPanelRows) __builtin_memcpy(to, columns[i], kLanes);
  }
}

// Packs half a panel with a codebook. codebook.h reads what this writes.
class IndexPacker {
 public:
  IndexPacker(const BitField* fields, int field_count, const PackedMatrix& matrix, int panel,
              int half)
      : fields_(fields),
        matrix_(matrix),
        book_(matrix.codebook),
        index_fields_(field_count - book_.has_signs),
        half_(half) {
    for (int f = 0; f < field_count; ++f)
      rows_[f].locate(fields[f], panel * kPanelRows + half * kLanes, matrix.rows);
  }

  void pack(Record record, int chunk) const {
    pack_indices(record, chunk);
    if (book_.has_signs) pack_signs(record, chunk);
  }

 private:
  void read(int field, int unit, int first_bit, U32* steps) const {
    read_field(fields_[field], rows_[field], fields_[field].units[unit], first_bit, steps);
  }

  void write(Record record, int first, int end, const U32* words) const {
    for (int word = first; word < end; ++word) store(record.at(word, half_), words[word - first]);
  }

  void pack_indices(Record record, int chunk) const {
    const int unit_columns = kUnitColumns * book_.width, parts = kChunkColumns / unit_columns;
    U32 low[2 * kUnitSteps] = {}, high[2 * kUnitSteps] = {}, plane[kUnitSteps] = {};
    for (int part = 0; part < parts; ++part) {
      const int unit = chunk * parts + part;
      if (unit * unit_columns >= matrix_.columns) break;
      rows_[0].prefetch_ahead(fields_[0], fields_[0].units + unit, unit);
      read(0, unit, 0, low + part * kUnitSteps);
      for (int f = 1, bit = 0; f < index_fields_; bit += fields_[f++].width)
        read(f, unit, bit, high + part * kUnitSteps);
    }
    for (int w = 0; w < parts * kUnitSteps; ++w)
      plane[w * book_.high_bits / 8] |= high[w] << w * book_.high_bits % 8;
    if (book_.shared_top_bit) {
      U32 tops{};
      for (int i = 0; i < 4; ++i) tops |= (plane[i] & 0x88) << 8 * i;
      for (int i = 0; i < 3; ++i)
        plane[i] = (plane[i] & 0x77777777) | (plane[3] << (3 - i) & 0x88888888);
      write(record, 0, 1, &tops);
    }
    write(record, record.layout.high, record.layout.low, plane);
    write(record, record.layout.low, record.layout.end, low);
  }

  void pack_signs(Record record, int chunk) const {
    U32 words[kRecordUnits] = {};
    const int first = chunk * kRecordUnits;
    for (int u = 0; u < min(kRecordUnits, matrix_.columns / kUnitColumns - first); ++u) {
      U32 steps[kUnitSteps] = {};
      read(index_fields_, first + u, 0, steps);
      for (int s = 0; s < kUnitSteps; ++s) words[u] |= steps[s] << (s / 2 + s % 2 * 4);
    }
    if (book_.even_signs) {
      for (U32& word : words) word ^= word << 4, word ^= word << 8, word ^= word << 16;
      for (int u = 0; u < kRecordUnits - 1; ++u)
        words[u] = (words[u] & 0x0fffffff) | words[kRecordUnits - 1] >> 4 * u << 28;
    }
    write(record, record.layout.signs, record.layout.high, words);
  }

  const BitField* fields_;
  const PackedMatrix& matrix_;
  const PackedCodebook& book_;
  int index_fields_, half_;
  FieldRows rows_[kMostFields];
};

inline bool pack(const BitField* fields, int field_count, const PackedMatrix& matrix,
                 int first_panel, int end_panel) {
  if (matrix.codebook.entries) {
    for (int v = 2 * first_panel; v < 2 * end_panel; ++v) {
      const IndexPacker packer(fields, field_count, matrix, v / 2, v % 2);
      for (int chunk = 0; chunk * kChunkColumns < matrix.columns; ++chunk)
        packer.pack({matrix, v / 2, chunk}, chunk);
    }
    return false;
  }
  FieldRows rows[kMostFields][kPackRows / kLanes];
  rows[0][0].locate(fields[0], first_panel * kPanelRows, matrix.rows);
  const int panels_at_once =
      rows[0][0].spread == FieldRows::kScattered ? 1 : kPackRows / kPanelRows;
  U32 not_numbers{};
  for (int panel = first_panel; panel < end_panel; panel += panels_at_once) {
    const int vectors = 2 * min(panels_at_once, end_panel - panel);
    for (int f = 0; f < field_count; ++f) {
      for (int v = 0; v < vectors; ++v)
        rows[f][v].locate(fields[f], panel * kPanelRows + v * kLanes, matrix.rows);
    }
    for (int unit = 0; unit < matrix.columns / kUnitColumns; ++unit) {
      for (int v = 0; v < vectors; ++v) {
        U32 steps[kUnitSteps];
        HALFBYTE_UNROLL for (U32& codes : steps) codes = U32{};
        for (int f = 0, bit = 0; f < field_count; bit += fields[f++].width) {
          rows[f][v].prefetch_ahead(fields[f], fields[f].units + unit, unit);
          read_field(fields[f], rows[f][v], fields[f].units[unit], bit, steps);
        }
        uint8_t* data = matrix.data + (panel + v / 2) * matrix.panel_bytes;
        if (matrix.levels == Levels::kFloat8) {
          for (const U32 codes : steps)
            not_numbers |= ((codes & 0x7f7f7f7f) + 0x01010101) & 0x80808080;
          write_by_column(data + int64_t{unit} * Unit<8>::kBytes + v % 2 * kLanes, steps);
          continue;
        }
        with_bits(matrix.bits, [&](auto bits) {
          using Codes = Unit<bits.value>;
          Codes::write(data + int64_t{unit} * Codes::kBytes, v % 2, steps);
        });
      }
    }
  }
  return any(I32(not_numbers));
}

}  // namespace halfbyte::HALFBYTE_ISA
