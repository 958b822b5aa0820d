#include "matrix.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

namespace halfbyte {
namespace {

constexpr int64_t kMostColumns = 1 << 24, kMostRows = 1 << 24;

void require_shape(int64_t rows, int64_t columns) {
  require(rows > 0 && rows <= kMostRows && columns > 0 && columns <= kMostColumns,
          "a matrix is empty or too large");
}

template <class Element>
void interleave_panel(const Strided& from, int first_row, int panel_rows, Element* to) {
  constexpr int64_t kRun = 32;  // columns copied from one row before the next, to reuse its line
  const int rows = std::min<int64_t>(panel_rows, from.rows - first_row);
  for (int64_t first = 0; first < from.columns; first += kRun) {
    const int64_t end = std::min(first + kRun, from.columns);
    for (int r = 0; r < rows; ++r) {
      const Element* row =
          static_cast<const Element*>(from.data) + (first_row + r) * from.row_stride;
      for (int64_t c = first; c < end; ++c) to[c * panel_rows + r] = row[c * from.column_stride];
    }
  }
}

// The widest group that no factor changes within.
int group_of(const QuantizedSource& source) {
  int group = kMaxGroup;
  while (round_up(source.columns, kUnitColumns) % group) group /= 2;
  for (const auto& factor : source.factors) {
    if (!factor || factor->span >= source.columns) continue;
    require(factor->span > 0 && factor->span % kMinGroup == 0, "a span is no multiple of 16");
    while (factor->span % group) group /= 2;
  }
  return group;
}

bool is_float8(std::span<const float> table) {
  for (size_t code = 0; code < table.size(); ++code) {
    const int exponent = code >> 3 & 15, mantissa = code & 7;
    const float magnitude = std::ldexp(exponent ? 8 + mantissa : 2 * mantissa, exponent - 10);
    if ((code & 127) != 127 && table[code] != (code & 128 ? -magnitude : magnitude)) return false;
  }
  return table.size() == 256;
}

// Products of 8-bit codes can saturate, so the table is rounded to 7 bits, on whichever grid
// suits it best. Zero stays exact if all levels do.
void fit_small_table(PackedMatrix& matrix) {
  const std::span<const float> table(matrix.table, 16);
  const float low = std::min(0.0f, std::ranges::min(table));
  const float range = std::max(std::ranges::max(table), 0.0f) - low;
  double least_error = std::numeric_limits<double>::infinity();
  float best_shift = 0;
  for (const float shift : {0.0f, 0.25f, 0.5f, 0.75f}) {
    const float fewest = shift == 0 ? 86 : 120;  // coarse grids are only worth it if they are exact
    for (float steps = 126; steps >= fewest && range > 0 && least_error > 0; steps -= 0.125f) {
      const float step = range / steps;
      double error = 0;
      for (const float value : table)
        error += std::pow((std::round(value / step + shift) - shift) * step - value, 2);
      if (error < least_error) least_error = error, matrix.table_step = step, best_shift = shift;
    }
  }
  const float lowest = std::round(low / matrix.table_step + best_shift);
  matrix.table_zero = best_shift - lowest;
  for (size_t i = 0; i < sizeof matrix.small_table; ++i) {
    matrix.small_table[i] = std::round(table[i % 16] / matrix.table_step + best_shift) - lowest;
  }
}

int common_zero(const QuantizedSource& source, const PackedMatrix& matrix) {
  const auto& zero = source.factors[kZero];
  if (matrix.group > kUnitColumns || source.factors[kOffset]) return 0;
  float level = matrix.table_zero;
  if (zero) {
    const Strided& values = zero->values;
    if (!source.table.empty() || values.type != Type::kFloat32 || values.columns > 1) return 0;
    const auto* rows = static_cast<const float*>(values.data);
    level = rows[0];
    for (int64_t row = 1; row < values.rows; ++row) {
      if (rows[row * values.row_stride] != level) return 0;
    }
  }
  return level > 0 && level < 256 && level == std::floor(level) ? level : 0;
}

void require_within_data(const BitField& field, int rows, int columns) {
  const auto [first_row, last_row] = std::minmax_element(field.row_bits, field.row_bits + rows);
  const auto [first, last] = std::minmax_element(field.column_bits, field.column_bits + columns);
  require(field.width >= 1 && field.width <= 8 && field.flip >> field.width == 0, "bad bit field");
  const int64_t room = 8 * field.bytes - field.width;
  require(*first_row >= 0 && *first >= 0 && *last_row <= room && *last <= room - *last_row,
          "codes lie outside their tensor");
  for (int row = 0; row < rows && field.bytes >= INT32_MAX - 8; row += kPackRows) {
    const auto [low, high] =
        std::ranges::minmax(std::span(field.row_bits + row, std::min<int>(kPackRows, rows - row)));
    require((high - low + *last) / 8 < INT32_MAX - 8, "neighbouring rows lie over 2 GiB apart");
  }
}

// Groups each unit's columns into words, so that a word is read once for all the codes in it.
std::vector<UnitWords> find_words(const BitField& field, int rows, int columns) {
  const auto on_a_byte = [](int64_t bit) { return bit % 8 == 0; };
  const int word_bits = std::all_of(field.row_bits, field.row_bits + rows, on_a_byte) ? 32 : 24;
  std::vector<UnitWords> units(ceil_div(columns, kUnitColumns) + 1);
  for (int first = 0; first < columns; first += kUnitColumns) {
    UnitWords& unit = units[first / kUnitColumns];
    unit.one_code_a_word = unit.steps_are_words = true;
    for (int i = 0; i < kUnitColumns; ++i) {
      const int64_t bit = field.column_bits[std::min(first + i, columns - 1)];
      const auto holds_it = [&](int64_t byte) {
        return bit >= 8 * byte && bit + field.width <= 8 * byte + word_bits;
      };
      const int word = std::find_if(unit.bytes, unit.bytes + unit.count, holds_it) - unit.bytes;
      if (word == unit.count) unit.bytes[unit.count++] = bit / 8;
      unit.word_of[i] = word, unit.shifts[i] = bit - int64_t{8} * unit.bytes[word];
      unit.last_byte = std::max(unit.last_byte, unit.bytes[word]);
      unit.one_code_a_word &= unit.shifts[i] == 0;
      unit.steps_are_words &=
          i % 4 == 0 || (word == unit.word_of[i - 1] && unit.shifts[i] == unit.shifts[i - 1] + 8);
    }
  }
  return units;
}

RecordLayout record_layout(const PackedMatrix& matrix, int columns) {
  const PackedCodebook& book = matrix.codebook;
  const int indices = columns / book.width,
            sign_words = std::min(columns / 32, 8 - book.even_signs);
  const int high_words = ceil_div(indices * book.high_bits, 32);
  RecordLayout layout;
  layout.signs = book.has_subscales ? ceil_div(columns / matrix.group, 8) : 0;
  layout.high = layout.signs + (book.has_signs ? sign_words : 0);
  layout.low = layout.high + (book.shared_top_bit ? std::min(high_words, 3) : high_words);
  layout.end = layout.low + indices / 4;
  return layout;
}

}  // namespace

Codebook::Codebook(std::span<const uint8_t> codes, int width, bool even_signs, bool shared_top_bit)
    : width(width), even_signs(even_signs), shared_top_bit(shared_top_bit) {
  require((width == 4 || width == 8) && !codes.empty() && codes.size() % width == 0 &&
              std::ranges::max(codes) < 16,
          "a codebook has 4 or 8 codes of 4 bits in each entry");
  entries.resize(codes.size() / width);
  for (size_t i = 0; i < codes.size(); ++i)
    entries[i / width] |= uint32_t{codes[i]} << (i % 4 * 8 + i % width / 4 * 4);
}

Matrix::Matrix(Device& device, const Strided& dense) : kernels_(device.kernels) {
  require_shape(dense.rows, dense.columns);
  require(size_of(dense.type) > 1, "a dense matrix has 16 or 32 bits");
  packed_.rows = dense.rows;
  packed_.inputs = packed_.columns = dense.columns;
  packed_.dense_type = dense.type;
  packed_.panel_bytes = int64_t{packed_.columns} * kernels_.panel_rows * size_of(dense.type);
  packed_.data = interleave(device, dense, packed_.columns);
}

Matrix::Matrix(Device& device, const QuantizedSource& source) : kernels_(device.kernels) {
  require_shape(source.rows, source.columns);
  require(source.factors[kScale].has_value(), "a quantized matrix needs a scale");
  packed_.rows = source.rows;
  packed_.columns = round_up(source.columns, kUnitColumns);
  packed_.group = group_of(source);
  for (const BitField& field : source.fields) {
    require_within_data(field, source.rows, source.field_columns());
    packed_.bits += field.width;
  }
  require(source.codebook || !source.signs, "signs need a codebook");
  if (source.codebook) take_codebook(source, std::exchange(packed_.bits, 4));
  require(packed_.bits >= 2 && packed_.bits <= 8 && packed_.bits != 7, "unsupported code width");
  packed_.level_bits = source.table.empty() ? packed_.bits : kSmallTableBits;
  take_inputs(source.input_index, source.columns);
  take_table(source.table);
  for (int name = 0; name < kFactorCount; ++name) {
    if (const auto& factor = source.factors[name]) {
      require(factor->span > 0 && factor->values.rows == source.rows &&
                  factor->values.columns == ceil_div<int64_t>(source.columns, factor->span),
              "a factor's shape does not fit its matrix");
      if (name != kSubscale || !codebook_)
        take_factor(device, static_cast<FactorName>(name), *factor);
    }
  }
  packed_.common_zero = common_zero(source, packed_);
  take_codes(device, source);
  if (packed_.codebook.has_subscales) take_nibble_subscales(device, *source.factors[kSubscale]);
}

bool Matrix::orders_inputs_like(const Matrix& other) const {
  return packed_.columns == other.packed_.columns && input_index_ == other.input_index_;
}

uint8_t* Matrix::allocate(Device& device, int64_t bytes) {
  bytes_ += bytes;
  return memory_.emplace_back(device.arena.allocate(bytes)).get();
}

// [rows, columns] -> [panel][column][row], with zeros past the ends.
uint8_t* Matrix::interleave(Device& device, const Strided& values, int columns) {
  const int size = size_of(values.type), panel_rows = kernels_.panel_rows;
  const int64_t panel_bytes = int64_t{columns} * panel_rows * size;
  uint8_t* data = allocate(device, panels() * panel_bytes);
  device.pool.for_each(panels(), values.rows * values.columns, [&](int64_t panel) {
    void* to = data + panel * panel_bytes;
    const int row = panel * panel_rows;
    if (size == 4) interleave_panel(values, row, panel_rows, static_cast<uint32_t*>(to));
    if (size == 2) interleave_panel(values, row, panel_rows, static_cast<uint16_t*>(to));
    if (size == 1) interleave_panel(values, row, panel_rows, static_cast<uint8_t*>(to));
  });
  return data;
}

void Matrix::take_inputs(std::span<const int32_t> input_index, int columns) {
  packed_.inputs = columns;
  if (input_index.empty()) return;
  require(std::ssize(input_index) == columns, "the input index does not fit its matrix");
  packed_.inputs -= std::ranges::count(input_index, -1);
  require(std::ranges::min(input_index) >= -1 && std::ranges::max(input_index) < packed_.inputs,
          "the input index names an input that does not exist");
  input_index_.assign(input_index.begin(), input_index.end());
  input_index_.resize(packed_.columns, -1);
  packed_.input_index = input_index_.data();
}

void Matrix::take_factor(Device& device, FactorName name, const QuantizedSource::Factor& factor) {
  const int entries = factor.values.columns;
  for (int column = 0; column < packed_.columns; column += packed_.group) {
    entry_of_group_[name].push_back(std::min(column / factor.span, entries - 1));
  }
  packed_.factors[name] = {interleave(device, factor.values, entries), factor.values.type, entries,
                           factor.span, entry_of_group_[name].data()};
}

void Matrix::take_table(std::span<const float> table) {
  if (table.empty()) return;
  require(table.size() == 1u << packed_.bits && packed_.bits % 4 == 0, "bad table size");
  std::ranges::copy(table, packed_.table);
  packed_.levels = is_float8(table) ? Levels::kFloat8 : Levels::kTable;
  if (packed_.bits == 8) return;
  require(std::ranges::all_of(table, [](float x) { return std::isfinite(x); }), "bad table");
  fit_small_table(packed_);
}

void Matrix::take_codebook(const QuantizedSource& source, int index_bits) {
  codebook_ = source.codebook;
  const int high_bits = index_bits - 8;
  require(source.fields[0].width == 8 && high_bits <= 4 && high_bits != 3 &&
              codebook_->entries.size() == 1u << index_bits && source.columns % 8 == 0,
          "the indices do not fit their codebook");
  require(!source.table.empty() && !source.factors[kZero] && !source.factors[kOffset] &&
              !source.factors[kSuboffset],
          "a codebook needs a table, and allows only scales");
  if (source.signs) {
    require(source.signs->width == 1, "a sign is one bit");
    require_within_data(*source.signs, source.rows, source.columns);
  }
  PackedCodebook& book = packed_.codebook;
  book = {.entries = codebook_->entries.data(),
          .width = codebook_->width,
          .high_bits = high_bits,
          .has_subscales = source.factors[kSubscale].has_value(),
          .has_signs = source.signs.has_value(),
          .even_signs = codebook_->even_signs,
          .whole = {},
          .last = {}};
  book.shared_top_bit = codebook_->shared_top_bit && book.has_subscales && high_bits == 4 &&
                        book.width == 8 && packed_.group == kUnitColumns;
  book.whole = record_layout(packed_, kChunkColumns);
  book.last = record_layout(packed_, (packed_.columns - 1) % kChunkColumns + 1);
}

void Matrix::take_nibble_subscales(Device& device, const QuantizedSource::Factor& factor) {
  const Strided& values = factor.values;
  require(values.type == Type::kUInt8, "a codebook's subscales are bytes");
  const int panel_rows = kernels_.panel_rows, chunk_groups = kChunkColumns / packed_.group;
  const int word_groups = std::min(chunk_groups, 8);
  std::vector<int64_t> places;  // of each group's subscale in a row, up to a whole word's
  for (int column = 0; column < round_up(packed_.columns, word_groups * packed_.group);
       column += packed_.group)
    places.push_back(std::min<int64_t>(column / factor.span, values.columns - 1) *
                     values.column_stride);

  std::atomic<bool> fits = true;
  device.pool.for_each(panels(), values.rows * values.columns, [&](int64_t panel) {
    auto* records = reinterpret_cast<uint32_t*>(packed_.data + panel * packed_.panel_bytes);
    const int rows = std::min<int64_t>(panel_rows, values.rows - panel * panel_rows);
    uint32_t stray_bits = 0;
    for (int first = 0; first < std::ssize(places); first += word_groups) {
      const int word = first / chunk_groups * packed_.codebook.whole.end + first % chunk_groups / 8;
      for (int r = 0; r < rows; ++r) {
        const auto* row =
            static_cast<const uint8_t*>(values.data) + (panel * panel_rows + r) * values.row_stride;
        uint32_t nibbles = 0;
        for (int g = 0; g < word_groups; ++g) {
          const uint32_t even = row[places[first + g]] ^ 1;
          stray_bits |= even, nibbles |= even >> 1 << 4 * g;
        }
        records[word * panel_rows + r] |= nibbles;
      }
    }
    if (stray_bits & ~(packed_.codebook.shared_top_bit ? 14u : 30u)) fits = false;
  });
  require(fits, "a codebook's subscales are odd and fit in four bits");
}

void Matrix::take_codes(Device& device, const QuantizedSource& source) {
  std::vector<BitField> fields = source.fields;
  if (source.signs) fields.push_back(*source.signs);
  std::vector<std::vector<UnitWords>> units;
  uint8_t short_fields[8][4] = {};  // codes are read four bytes at a time
  for (size_t f = 0; f < fields.size(); ++f) {
    BitField& field = fields[f];
    const int columns = f < source.fields.size() ? source.field_columns() : source.columns;
    field.units = units.emplace_back(find_words(field, source.rows, columns)).data();
    field.unit_bytes = std::min<int64_t>(
        ceil_div(field.bytes * kUnitColumns / source.rows, columns), kUnitColumns);
    if (field.bytes >= 4) continue;
    field.data = static_cast<uint8_t*>(std::memcpy(short_fields[f], field.data, field.bytes));
    field.bytes = 4;
  }
  const PackedCodebook& book = packed_.codebook;
  const int64_t row_bytes =
      codebook_
          ? 4 * (int64_t{packed_.columns - 1} / kChunkColumns * book.whole.end + book.last.end)
          : int64_t{packed_.columns} * packed_.bits / 8;
  packed_.panel_bytes = row_bytes * kernels_.panel_rows;
  // Kernels read as far into a short record as into a whole one.
  const int slack = 4 * (book.whole.end - book.last.end) * kernels_.panel_rows;
  packed_.data = allocate(device, panels() * packed_.panel_bytes + slack);

  const int step = kPackRows / kernels_.panel_rows;
  std::atomic<bool> has_nan = false;
  device.pool.for_ranges(ceil_div(panels(), step), [&](int begin, int end) {
    if (kernels_.pack(fields.data(), fields.size(), packed_, begin * step,
                      std::min(end * step, panels())))
      has_nan = true;
  });
  has_nan_ = has_nan;
}

}  // namespace halfbyte
