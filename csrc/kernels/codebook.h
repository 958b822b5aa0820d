// Reads a panel that has a codebook. Its indices and signs are expanded, in the cache, to the units
// of 4-bit codes that the products take from any other matrix with a table.
#pragma once

#include "factors.h"

namespace halfbyte::HALFBYTE_ISA {

constexpr int kPairBytes = 2 * kVectorBytes;  // one word for each of a panel's rows
constexpr int kRecordUnits = kChunkColumns / kUnitColumns;
constexpr int kEntryColumns = 8;  // in one word of 4-bit codes

template <class Any>
HALFBYTE_INLINE const uint8_t* bytes_of(const Any& any) {
  return reinterpret_cast<const uint8_t*>(&any);
}

struct ExpandedChunk {
  U32 words[kChunkColumns / kEntryColumns][2];
};
static_assert(sizeof(ExpandedChunk) == kRecordUnits * Unit<4>::kBytes);

// One chunk of a panel, as PackedCodebook describes it.
struct Record {
  Record(const PackedMatrix& matrix, int panel, int chunk)
      : data(matrix.data + panel * matrix.panel_bytes +
             chunk * matrix.codebook.whole.end * kPairBytes),
        layout((chunk + 1) * kChunkColumns < matrix.columns ? matrix.codebook.whole
                                                            : matrix.codebook.last) {}

  HALFBYTE_INLINE uint8_t* at(int word, int half) const {
    return data + word * kPairBytes + half * kVectorBytes;
  }
  HALFBYTE_INLINE U32 read(int word, int half) const { return load<U32>(at(word, half)); }

  uint8_t* data;
  const RecordLayout& layout;
};

// Even signs take seven nibbles a unit, each the XOR of the unit's nibbles so far. The last unit's
// lie in the top nibbles of the other seven words.
HALFBYTE_INLINE void read_even_signs(Record record, U32 (&out)[kRecordUnits][2]) {
  HALFBYTE_UNROLL for (int h = 0; h < 2; ++h) {
    U32 last{};
    HALFBYTE_UNROLL for (int unit = 0; unit < kRecordUnits - 1; ++unit) {
      const U32 word = record.read(record.layout.signs + unit, h), running = word << 4;
      out[unit][h] = running ^ running >> 4;
      last = last >> 4 | (word & 0xf0000000);
    }
    out[kRecordUnits - 1][h] = last ^ last >> 4;
  }
}

// A unit's shared top bit lies above its subscale. That frees a bit in each nibble of three high
// words, and those hold the fourth.
HALFBYTE_INLINE void read_shared_top_bits(Record record, U32 (&out)[4][2]) {
  HALFBYTE_UNROLL for (int h = 0; h < 2; ++h) {
    U32 words[4] = {};
    HALFBYTE_UNROLL for (int i = 0; i < 3; ++i) {
      const U32 word = record.read(record.layout.high + i, h);
      words[i] = word & 0x77777777, words[3] |= (word & 0x88888888) >> (3 - i);
    }
    HALFBYTE_UNROLL for (int i = 0; i < 4; ++i) {
      out[i][h] = words[i] | (record.read(0, h) >> 8 * i & 0x88) * 0x01010101;
    }
  }
}

// Joins the low and high bits of kWords words of indices. Word w, with indices 0 to 3, becomes
// out[w][half][0] with 0 and 2, and out[w][half][1] with 1 and 3.
template <int kHighBits, int kWords>
HALFBYTE_INLINE void widen_indices(const uint8_t* low, const uint8_t* high,
                                   U32 (&out)[kWords][2][2]) {
  constexpr uint32_t kHighMask = ((1u << kHighBits) - 1) * 0x01000100u;
  HALFBYTE_UNROLL for (int w = 0; w < kWords; ++w) {
    HALFBYTE_UNROLL for (int h = 0; h < 2; ++h) {
      const int bit = w * kHighBits;
      const U32 bytes = load<U32>(low + w * kPairBytes + h * kVectorBytes);
      const U32 tops = load<U32>(high + bit / 8 * kPairBytes + h * kVectorBytes);
      out[w][h][0] = (bytes & 0x00ff00ff) | (tops << (8 - bit % 8) & kHighMask);
      out[w][h][1] = (bytes >> 8 & 0x00ff00ff) | (tops >> bit % 8 & kHighMask);
    }
  }
}

// Looks up a record's units. kWide says whether an index has more than 8 bits.
template <int kWidth, bool kWide, bool kSigned>
class Expander {
 public:
  HALFBYTE_INLINE Expander(const PackedCodebook& book, Record record)
      : entries_(book.entries),
        low_(record.at(record.layout.low, 0)),
        signs_(record.at(record.layout.signs, 0)) {
    for (int at = 0; at < record.layout.end * kPairBytes; at += kCacheLine)
      prefetch(record.data, kPrefetchBytes + at);
    if (kSigned && book.even_signs) {
      read_even_signs(record, even_signs_);
      signs_ = bytes_of(even_signs_);
    }
    if constexpr (kWide) {
      const uint8_t* high = record.at(record.layout.high, 0);
      U32 tops[4][2];
      if (kWidth == 8 && book.shared_top_bit)
        read_shared_top_bits(record, tops), high = bytes_of(tops);
      if (book.high_bits == 1)
        widen_indices<1>(low_, high, wide_);
      else if (book.high_bits == 2)
        widen_indices<2>(low_, high, wide_);
      else
        widen_indices<4>(low_, high, wide_);
    }
  }

  HALFBYTE_INLINE void expand(int unit, int half, U32 (&codes)[4]) const {
    if constexpr (kWidth == kEntryColumns) {
      look_up(unit, half, codes);
    } else {
      HALFBYTE_UNROLL for (int i = 0; i < 2; ++i) {
        U32 steps[4];
        look_up(2 * unit + i, half, steps);
        codes[2 * i] = steps[0] | steps[1] << 4, codes[2 * i + 1] = steps[2] | steps[3] << 4;
      }
    }
    if constexpr (kSigned) {
      const U32 signs = load<U32>(signs_ + unit * kPairBytes + half * kVectorBytes);
      HALFBYTE_UNROLL for (int i = 0; i < 4; ++i) codes[i] |= signs << (3 - i) & 0x88888888;
    }
  }

 private:
  HALFBYTE_INLINE void look_up(int word, int half, U32 (&found)[4]) const {
    if constexpr (!kWide)
      return lookup_words(entries_, low_ + word * kPairBytes + half * kVectorBytes, found);
    HALFBYTE_UNROLL for (int odd = 0; odd < 2; ++odd) {
      U32 two[2];
      lookup_words(entries_, bytes_of(wide_[word][half][odd]), two);
      found[odd] = two[0], found[2 + odd] = two[1];
    }
  }

  const uint32_t* entries_;
  const uint8_t *low_, *signs_;
  U32 even_signs_[kRecordUnits][2], wide_[kChunkColumns / kWidth / 4][2][2];
};

template <int kWidth, bool kWide, bool kSigned>
__attribute__((noinline)) void expand_units(const PackedCodebook& book, Record record, int first,
                                            int end, ExpandedChunk& out) {
  const Expander<kWidth, kWide, kSigned> expander(book, record);
  for (int unit = first; unit < end; ++unit) {
    HALFBYTE_UNROLL for (int h = 0; h < 2; ++h) {
      U32 codes[4];
      expander.expand(unit, h, codes);
      HALFBYTE_UNROLL for (int i = 0; i < 4; ++i) out.words[4 * unit + i][h] = codes[i];
    }
  }
}

template <int kWidth>
HALFBYTE_INLINE auto expansion(const PackedCodebook& book) {
  if (book.high_bits)
    return book.has_signs ? expand_units<kWidth, true, true> : expand_units<kWidth, true, false>;
  return book.has_signs ? expand_units<kWidth, false, true> : expand_units<kWidth, false, false>;
}

// Returns the unit of a panel that starts at column `first`, and those after it up to `columns`
// more, within one chunk. They lie in the matrix, or in `room` if it has a codebook.
template <int kBits>
HALFBYTE_INLINE const uint8_t* find_units(const PackedMatrix& matrix, int panel, int first,
                                          int columns, ExpandedChunk& room) {
  const PackedCodebook& book = matrix.codebook;
  if (kBits != 4 || !book.entries)
    return matrix.data + panel * matrix.panel_bytes + first / kUnitColumns * Unit<kBits>::kBytes;
  const int unit = first % kChunkColumns / kUnitColumns;
  const auto expand = book.width == 4 ? expansion<4>(book) : expansion<8>(book);
  expand(book, {matrix, panel, first / kChunkColumns}, unit, unit + columns / kUnitColumns, room);
  return bytes_of(room) + unit * Unit<4>::kBytes;
}

HALFBYTE_INLINE uint32_t subscale_mask(const PackedCodebook& book) {
  return book.shared_top_bit ? 7 : 15;
}

HALFBYTE_INLINE F32 times_subscale(F32 scale, U32 nibble) {
  return fma(to_float(I32(nibble)), scale + scale, scale);
}

// Like read_factors, for a run of groups within one chunk of a matrix with subscales of 4 bits.
__attribute__((noinline)) inline void read_nibble_factors(const PackedMatrix& matrix, int panel,
                                                          int first_group, int groups,
                                                          Rounding rounding, Factors& out) {
  const int chunk_bits = __builtin_ctz(kChunkColumns) - __builtin_ctz(matrix.group);
  const Record record(matrix, panel, first_group >> chunk_bits);
  const uint32_t mask = subscale_mask(matrix.codebook);
  const int skipped = first_group & ((1 << chunk_bits) - 1);
  const bool rounded = rounding == Rounding::kSmallTable;
  const float step = rounded ? matrix.table_step : 1, zero = rounded ? matrix.table_zero : 0;
  const FactorRun scale{matrix.factors[kScale], panel, first_group, groups};
  scale.each(groups, [&](int g, int h, F32 value) {
    const unsigned at = skipped + g;
    const F32 product = times_subscale(value * step, record.read(at / 8, h) >> at % 8 * 4 & mask);
    out.scale[g][h] = product, out.offset[g][h] = product * zero;
  });
}

// Reads the factors of any quantized matrix.
HALFBYTE_INLINE void find_factors(const PackedMatrix& matrix, int panel, int first_group,
                                  int groups, Rounding rounding, Factors& out) {
  const auto read = matrix.codebook.has_subscales ? read_nibble_factors : read_factors;
  read(matrix, panel, first_group, groups, rounding, out);
}

}  // namespace halfbyte::HALFBYTE_ISA
