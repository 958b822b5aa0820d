// The processor: one instruction set's kernels, the threads that run them, and weights' memory.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
#include "memory.h"
#include "thread_pool.h"

namespace halfbyte {

// The kernels that this processor can run. The first are the default.
std::vector<const Kernels*> supported_kernels();

struct NotPermitted : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Device {
  Device(const Kernels& kernels, int threads);

  // Bytes a second that the threads read from a buffer of that size: the best of a few passes.
  double measure_bandwidth(size_t bytes);

  const Kernels& kernels;
  ThreadPool pool;
  Arena arena;
  Succession products;
};

// Kernels check nothing, so whatever calls them checks every size and index with this.
inline void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

}  // namespace halfbyte
