// Bindings that load and quantize weights.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../linear.h"
#include "arrays.h"

namespace halfbyte {
namespace {

using Bits = Array<const int64_t, 1>;
using Field = std::tuple<Array<const uint8_t, 1>, Bits, Bits, int, int>;
using Factors = std::array<std::optional<std::pair<Typed, int>>, kFactorCount>;

std::shared_ptr<Matrix> pack_dense(Device& device, const Typed& values) {
  return std::make_shared<Matrix>(device, strided(values));
}

BitField bit_field(const Field& field, int rows, int columns) {
  const auto& [data, row_bits, column_bits, width, flip] = field;
  require(std::ssize(row_bits) == rows && std::ssize(column_bits) == columns,
          "bit fields differ in shape");
  return {data.data(), std::ssize(data), row_bits.data(), column_bits.data(), width, flip};
}

std::shared_ptr<Matrix> pack_quantized(Device& device, const std::vector<Field>& fields,
                                       const Factors& factors, const std::optional<Floats>& table,
                                       const std::optional<Indices>& input_index,
                                       std::shared_ptr<const Codebook> codebook,
                                       const std::optional<Field>& signs) {
  require(!fields.empty(), "a quantized matrix needs codes");
  QuantizedSource source{};
  source.rows = std::get<1>(fields[0]).size(), source.columns = std::get<2>(fields[0]).size();
  for (const Field& field : fields)
    source.fields.push_back(bit_field(field, source.rows, source.columns));
  if (codebook) source.columns *= codebook->width, source.codebook = codebook;
  if (signs) source.signs = bit_field(*signs, source.rows, source.columns);
  for (int name = 0; name < kFactorCount; ++name) {
    if (factors[name])
      source.factors[name] = {strided(factors[name]->first), factors[name]->second};
  }
  if (table) source.table = span_of(*table);
  if (input_index) source.input_index = span_of(*input_index);
  return std::make_shared<Matrix>(device, source);
}

void quantize(Device& device, const Typed& values, Method method, int group, const Floats& table,
              const Array<uint8_t, 2>& codes, const Output& scales, const Output& offsets) {
  const Strided weights = strided(values);
  require(size_of(weights.type) > 1 && (weights.column_stride == 1 || weights.columns == 1),
          "weights to quantize are floats in contiguous rows");
  require(group > 0 && group <= kMaxGroup && group % kMinGroup == 0 && table.size() == 16,
          "bad grid");
  const int64_t groups = ceil_div(weights.columns, group);
  require_shape(codes, weights.rows, groups * group);
  require_shape(scales, weights.rows, groups);
  require_shape(offsets, weights.rows, groups);
  const QuantizeTask task{weights,      method,        group,         table.data(),
                          codes.data(), scales.data(), offsets.data()};
  device.pool.for_ranges(
      ceil_div(weights.rows, device.kernels.panel_rows),
      [&](int begin, int end) { device.kernels.quantize_weights(task, begin, end); });
}

}  // namespace

void bind_weights(nb::module_& module) {
  using namespace nb::literals;
  const nb::call_guard<nb::gil_scoped_release> unlocked;

  nb::enum_<Type>(module, "Type")
      .value("float32", Type::kFloat32)
      .value("float16", Type::kFloat16)
      .value("bfloat16", Type::kBFloat16)
      .value("float8_e4m3fn", Type::kFloat8)
      .value("float8_e8m0fnu", Type::kPowerOfTwo)
      .value("uint8", Type::kUInt8)
      .value("int8", Type::kInt8);

  nb::enum_<Method>(module, "Method")
      .value("int4", Method::kInt4)
      .value("int8", Method::kInt8)
      .value("nf4", Method::kTable);

  nb::class_<Codebook>(module, "Codebook")
      .def("__init__", [](Codebook* self, const Array<const uint8_t, 2>& entries, bool even_signs,
                          bool shared_top_bit) {
        new (self) Codebook({entries.data(), entries.size()}, entries.shape(1), even_signs,
                            shared_top_bit);
      });

  nb::class_<Matrix>(module, "Matrix")
      .def_prop_ro("nbytes", &Matrix::bytes)
      .def_prop_ro("has_nan", &Matrix::has_nan);

  nb::class_<Linear>(module, "Linear")
      .def(nb::init<std::vector<std::shared_ptr<const Matrix>>, std::vector<float>, bool>())
      .def_prop_ro("inputs", &Linear::inputs)
      .def_prop_ro("outputs", &Linear::outputs);

  module.def("pack_dense", pack_dense, unlocked);
  module.def("pack_quantized", pack_quantized, "device"_a, "fields"_a, "factors"_a,
             "table"_a.none(), "input_index"_a.none(), "codebook"_a.none() = nb::none(),
             "signs"_a.none() = nb::none(), unlocked);
  module.def("quantize", quantize, "device"_a, "values"_a, "method"_a, "group"_a, "table"_a,
             "codes"_a.noconvert(), "scales"_a.noconvert(), "offsets"_a.noconvert(), unlocked);
}

}  // namespace halfbyte
