// NumPy arrays as the bindings take them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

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
void bind_sampling(nb::module_& module);

}  // namespace halfbyte
