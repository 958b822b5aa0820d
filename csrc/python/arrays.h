// NumPy arrays as the bindings take them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>

#include <span>

#include "../device.h"

namespace halfbyte {

namespace nb = nanobind;

template <class T, int kDimensions>
using Array = nb::ndarray<T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;

using Input = Array<const float, 2>;
// Bound with noconvert(): a converted copy would take the results with it.
using Output = Array<float, 2>;
using Indices = Array<const int32_t, 1>;
using Floats = Array<const float, 1>;

// NumPy cannot export bfloat16 or float8, so a matrix comes as integers of its size, and its type.
using Typed = std::pair<nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>, Type>;

inline Strided strided(const Typed& typed) {
  const auto& [array, type] = typed;
  require(array.itemsize() == static_cast<size_t>(size_of(type)),
          "an array is not of its type's size");
  return {array.data(),    type,           array.shape_ptr()[0], array.shape_ptr()[1],
          array.stride(0), array.stride(1)};
}

template <class T, class... Traits>
std::span<T> span_of(const nb::ndarray<T, Traits...>& array) {
  return {array.data(), array.size()};
}

template <class AnyArray>
void require_shape(const AnyArray& array, size_t rows, size_t columns) {
  require(array.shape(0) == rows && array.shape(1) == columns, "a tensor has the wrong shape");
}

void bind_weights(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_adapters(nb::module_& module);
void bind_sampling(nb::module_& module);

}  // namespace halfbyte
