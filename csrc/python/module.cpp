// halfbyte._native. src/halfbyte/_native.pyi has its signatures.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"

using namespace halfbyte;

NB_MODULE(_native, module) {
  module.attr("MIN_GROUP") = kMinGroup;

  nb::exception<NotPermitted>(module, "NotPermitted", PyExc_PermissionError);

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
    return names;
  });

  nb::class_<Device>(module, "Device")
      .def("__init__",
           [](Device* device, const std::string& instruction_set, int threads) {
             require(threads > 0, "a device needs a thread");
             for (const Kernels* kernels : supported_kernels()) {
               if (kernels->name == instruction_set)
                 return void(new (device) Device(*kernels, threads));
             }
             require(false, "this processor lacks that instruction set");
           })
      .def_prop_ro("instruction_set", [](const Device& device) { return device.kernels.name; })
      .def_prop_ro("threads", [](const Device& device) { return device.pool.threads(); })
      .def("measure_bandwidth", &Device::measure_bandwidth,
           nb::call_guard<nb::gil_scoped_release>());

  bind_weights(module);
  bind_operations(module);
  bind_adapters(module);
  bind_sampling(module);
}
