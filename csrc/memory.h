// Memory straight from the system: pages cost nothing until they are written.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

namespace halfbyte {

// Zeroed pages. Huge ones spare the TLB when weights stream, but are taken 2 MiB at a time.
class Pages {
 public:
  enum Size { kSmall, kHuge };

  Pages(size_t bytes, Size size);
  Pages(const Pages&) = delete;
  ~Pages();

  uint8_t* data() const { return data_; }
  size_t bytes() const { return bytes_; }

  // Gives the whole pages of a range back to the system. Their contents become unspecified.
  void release(size_t offset, size_t bytes);

 private:
  void* mapping_;
  uint8_t* data_;
  size_t bytes_, mapped_;
};

// Lays allocations end to end in huge pages, so that small matrices get those too.
class Arena {
 public:
  std::shared_ptr<uint8_t> allocate(size_t bytes);

 private:
  std::mutex mutex_;
  std::shared_ptr<Pages> slab_;
  size_t used_ = 0;
};

// Buffers that a thread keeps between calls, aligned to a cache line; each use has its own.
enum class Scratch { kInputs, kSharedInputs, kGates, kResults, kTask, kCount };
void* scratch(Scratch use, size_t bytes);

}  // namespace halfbyte
