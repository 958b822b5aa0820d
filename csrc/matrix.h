// A weight matrix, copied into the kernels' layout.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device.h"

namespace halfbyte {

// The runs of 4-bit codes that an index chooses from. Matrices share one, so it stays in the cache.
struct Codebook {
  Codebook(std::span<const uint8_t> codes, int width, bool even_signs, bool shared_top_bit);

  std::vector<uint32_t> entries;
  int width;
  bool even_signs, shared_top_bit;
};

// The arguments of w = (table[code] - zero) * (scale * subscale) - offset * suboffset.
struct QuantizedSource {
  struct Factor {
    Strided values;  // [rows, entries]
    int span;        // columns an entry: a multiple of kMinGroup, or all of them
  };

  int rows, columns;
  std::vector<BitField> fields;
  std::array<std::optional<Factor>, kFactorCount> factors;
  std::span<const float> table;
  std::span<const int32_t> input_index;
  std::shared_ptr<const Codebook> codebook = {};  // if so, the fields hold its indices
  std::optional<BitField> signs = {};

  int field_columns() const { return codebook ? columns / codebook->width : columns; }
};

class Matrix {
 public:
  Matrix(Device& device, const Strided& dense);
  Matrix(Device& device, const QuantizedSource& source);
  Matrix(const Matrix&) = delete;

  const PackedMatrix& packed() const { return packed_; }
  const Kernels& kernels() const { return kernels_; }
  int panels() const { return ceil_div(packed_.rows, kernels_.panel_rows); }
  int64_t bytes() const { return bytes_; }
  bool has_nan() const { return has_nan_; }
  bool orders_inputs_like(const Matrix& other) const;

 private:
  uint8_t* allocate(Device& device, int64_t bytes);
  uint8_t* interleave(Device& device, const Strided& values, int columns);
  void take_inputs(std::span<const int32_t> input_index, int columns);
  void take_factor(Device& device, FactorName name, const QuantizedSource::Factor& factor);
  void take_table(std::span<const float> table);
  void take_codebook(const QuantizedSource& source, int index_bits);
  void take_codes(Device& device, const QuantizedSource& source);
  void take_nibble_subscales(Device& device, const QuantizedSource::Factor& factor);

  const Kernels& kernels_;
  PackedMatrix packed_;
  std::vector<std::shared_ptr<uint8_t>> memory_;
  std::shared_ptr<const Codebook> codebook_;
  std::vector<int32_t> input_index_, entry_of_group_[kFactorCount];
  int64_t bytes_ = 0;
  bool has_nan_ = false;
};

}  // namespace halfbyte
