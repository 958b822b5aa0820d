// Bindings that load and apply adapters' low-rank updates.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../low_rank.h"
#include "arrays.h"

namespace halfbyte {
namespace {

using Part = std::tuple<int, Typed, Typed, float, std::optional<Floats>, std::optional<Floats>>;

void make_update(Update* self, Device& device, const std::vector<Part>& parts) {
  const auto given = [](const std::optional<Floats>& values) {
    return values ? span_of(*values) : std::span<const float>{};
  };
  std::vector<UpdateSource> sources;
  for (const auto& [first_output, a, b, scale, bias, gain] : parts)
    sources.push_back({first_output, strided(a), strided(b), scale, given(bias), given(gain)});
  new (self) Update(device, sources);
}

void add_updates(Device& device, const Updates& updates, const AdapterRows& rows, const Input& x,
                 const Output& y) {
  require_shape(x, rows.tokens, x.shape(1));
  require_shape(y, rows.tokens, y.shape(1));
  updates.add(device, rows, x.data(), x.shape(1), y.data(), y.shape(1));
}

}  // namespace

void bind_adapters(nb::module_& module) {
  using namespace nb::literals;

  nb::class_<Update>(module, "Update").def("__init__", make_update);
  nb::class_<Updates>(module, "Updates")
      .def("__init__", [](Updates* self, std::vector<std::optional<std::shared_ptr<Update>>> all) {
        new (self) Updates;
        for (const auto& update : all) self->by_adapter.push_back(update.value_or(nullptr));
      });
  nb::class_<AdapterRows>(module, "AdapterRows")
      .def("__init__", [](AdapterRows* self, const Indices& adapters) {
        new (self) AdapterRows(span_of(adapters));
      });
  module.def("add_updates", add_updates, "device"_a, "updates"_a, "rows"_a, "x"_a,
             "y"_a.noconvert(), nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace halfbyte
