// Reads a panel that has a codebook. Its indices and signs are expanded, in the cache, to the units
// of 4-bit codes that the products take from any other matrix with a table.
#pragma once

#include "factors.h"

namespace halfbyte::HALFBYTE_ISA {

constexpr int kPairBytes = 2 * kVectorBytes;  // one word for each of a panel's rows
constexpr int kEntryColumns = 8;              // in one word of 4-bit codes

struct ExpandedChunk {
  U32 words[kChunkColumns / kEntryColumns][2];
};
static_assert(sizeof(ExpandedChunk) == kChunkColumns / kUnitColumns * Unit<4>::kBytes);

HALFBYTE_INLINE uint8_t* chunk_record(const PackedMatrix& matrix, int panel, int chunk) {
  return matrix.data + panel * matrix.panel_bytes + chunk * matrix.codebook.end * kPairBytes;
}

// Joins the low and high bits of `count` words of indices. Word w, with indices 0 to 3, becomes
// out[w][half][0] with 0 and 2, and out[w][half][1] with 1 and 3.
HALFBYTE_INLINE void widen_indices(const uint8_t* low, const uint8_t* high, int high_bits,
                                   int count, U32 (*out)[2][2]) {
  const uint32_t high_mask = ((1u << high_bits) - 1) * 0x01000100u;
  for (int w = 0; w < count; high += kPairBytes) {
    U32 tops[2] = {load<U32>(high), load<U32>(high + kVectorBytes)};
    for (int bit = 0; bit < 8; bit += high_bits, ++w) {
      HALFBYTE_UNROLL for (int h = 0; h < 2; ++h) {
        const U32 bytes = load<U32>(low + w * kPairBytes + h * kVectorBytes);
        out[w][h][0] = (bytes & 0x00ff00ff) | (tops[h] << 8 & high_mask);
        out[w][h][1] = (bytes >> 8 & 0x00ff00ff) | (tops[h] & high_mask);
        tops[h] >>= high_bits;
      }
    }
  }
}

// Expands units [first, end) of a chunk. entry(word, i, half) looks up index i of that word.
template <int kWidth, bool kSigned, class Entry>
HALFBYTE_INLINE void expand_units(const uint8_t* signs, int first, int end, const Entry& entry,
                                  ExpandedChunk& out) {
  for (int unit = first; unit < end; ++unit) {
    HALFBYTE_UNROLL for (int h = 0; h < 2; ++h) {
      HALFBYTE_UNROLL for (int i = 0; i < kUnitColumns / kEntryColumns; ++i) {
        U32 codes;
        if constexpr (kWidth == kEntryColumns) {
          codes = entry(unit, i, h);
        } else {
          const int word = 2 * unit + i / 2;
          codes = entry(word, i % 2 * 2, h) | entry(word, i % 2 * 2 + 1, h) << 4;
        }
        if constexpr (kSigned)
          codes |= load<U32>(signs + unit * kPairBytes + h * kVectorBytes) << (3 - i) & 0x88888888;
        out.words[4 * unit + i][h] = codes;
      }
    }
  }
}

template <int kWidth, bool kSigned>
__attribute__((noinline)) void expand_chunk(const PackedCodebook& book, const uint8_t* record,
                                            int first, int end, ExpandedChunk& out) {
  for (int at = 0; at < book.end * kPairBytes; at += kCacheLine)
    prefetch(record, kPrefetchBytes + at);
  const uint32_t* entries = book.entries;
  const uint8_t *low = record + book.low * kPairBytes, *signs = record + book.signs * kPairBytes;
  if (book.high_bits == 0) {
    const auto entry = [&](int word, int i, int h) __attribute__((always_inline)) {
      return lookup_words(entries, low + word * kPairBytes + h * kVectorBytes + i);
    };
    return expand_units<kWidth, kSigned>(signs, first, end, entry, out);
  }
  constexpr int kWords = kChunkColumns / kWidth / 4;
  U32 wide[kWords][2][2];
  widen_indices(low, record + book.high * kPairBytes, book.high_bits, kWords, wide);
  const auto entry = [&](int word, int i, int h) __attribute__((always_inline)) {
    return lookup_words(entries, reinterpret_cast<const uint16_t*>(&wide[word][h][i % 2]) + i / 2);
  };
  expand_units<kWidth, kSigned>(signs, first, end, entry, out);
}

// Returns the unit of a panel that starts at column `first`, and those after it up to `columns`
// more, within one chunk. They lie in the matrix, or in `room` if it has a codebook.
template <int kBits>
HALFBYTE_INLINE const uint8_t* find_units(const PackedMatrix& matrix, int panel, int first,
                                          int columns, ExpandedChunk& room) {
  const PackedCodebook& book = matrix.codebook;
  if (kBits != 4 || !book.entries)
    return matrix.data + panel * matrix.panel_bytes + first / kUnitColumns * Unit<kBits>::kBytes;
  const auto expand = book.width == 4
                          ? book.has_signs ? expand_chunk<4, true> : expand_chunk<4, false>
                      : book.has_signs ? expand_chunk<8, true>
                                       : expand_chunk<8, false>;
  const int unit = first % kChunkColumns / kUnitColumns;
  expand(book, chunk_record(matrix, panel, first / kChunkColumns), unit,
         unit + columns / kUnitColumns, room);
  return reinterpret_cast<const uint8_t*>(&room) + unit * Unit<4>::kBytes;
}

// Like read_factors, for a run of groups within one chunk of a matrix with subscales of 4 bits.
__attribute__((noinline)) inline void read_nibble_factors(const PackedMatrix& matrix, int panel,
                                                          int first_group, int groups,
                                                          Rounding rounding, Factors& out) {
  const int chunk_bits = __builtin_ctz(kChunkColumns) - __builtin_ctz(matrix.group);
  const uint8_t* subscales = chunk_record(matrix, panel, first_group >> chunk_bits);
  const int skipped = first_group & ((1 << chunk_bits) - 1);
  const bool rounded = rounding == Rounding::kSmallTable;
  const float step = rounded ? matrix.table_step : 1, zero = rounded ? matrix.table_zero : 0;
  const auto put = [&](int g, int h, F32 scale) __attribute__((always_inline)) {
    const unsigned at = skipped + g;
    const U32 word = load<U32>(subscales + at / 8 * kPairBytes + h * kVectorBytes);
    const F32 product = fma(to_float(I32(word >> at % 8 * 4 & 15)), scale + scale, scale);
    out.scale[g][h] = product, out.offset[g][h] = product * zero;
  };
  const FactorRun scale{matrix.factors[kScale], panel, first_group, groups};
  if (!scale.is_constant())
    return scale.each(groups, [&](int g, int h, F32 value) { put(g, h, value * step); });
  const auto [low, high] = scale.first_or(true, 0).halves;
  for (int g = 0; g < groups; ++g) put(g, 0, low * step), put(g, 1, high * step);
}

// Reads the factors of any quantized matrix.
HALFBYTE_INLINE void find_factors(const PackedMatrix& matrix, int panel, int first_group,
                                  int groups, Rounding rounding, Factors& out) {
  const auto read = matrix.codebook.has_subscales ? read_nibble_factors : read_factors;
  read(matrix, panel, first_group, groups, rounding, out);
}

}  // namespace halfbyte::HALFBYTE_ISA
