// Fetches the next product's weights while the caller is busy between two products. With a small
// model that is a third of a step, during which the memory would otherwise be idle.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

namespace halfbyte {

// The memory that a loop's items read. It holds only addresses, and a prefetch never faults, so
// it may outlive that memory.
struct Footprint {
  struct Array {
    uintptr_t address;
    int64_t item_bytes;
    int first_item, end_item;
  };

  void add(const void* data, int64_t item_bytes, int first_item, int end_item) {
    if (count == kMostArrays) return;
    arrays[count++] = {reinterpret_cast<uintptr_t>(data), item_bytes, first_item, end_item};
  }

  static constexpr int kMostArrays = 15;  // three matrices, with four factors each
  int items = 0, count = 0;
  Array arrays[kMostArrays];
};

// One thread's progress through its share of a footprint.
class ReadAhead {
 public:
  void start(const Footprint& footprint, int first_item, int end_item) {
    footprint_ = footprint, item_ = first_item, end_item_ = end_item;
    array_ = 0, offset_ = 0, budget_ = kMostBytes;
  }

  // Prefetches a few cache lines. Returns false once there is nothing left to prefetch.
  bool advance() {
    if (item_ >= end_item_ || budget_ <= 0) return false;
    const Footprint::Array& array = footprint_.arrays[array_];
    const int64_t bytes =
        item_ >= array.first_item && item_ < array.end_item ? array.item_bytes : 0;
    const uintptr_t address = array.address + (item_ - array.first_item) * array.item_bytes;
    for (int line = 0; line < 16 && offset_ < bytes; ++line, offset_ += 64, budget_ -= 64)
      __builtin_prefetch(reinterpret_cast<const void*>(address + offset_), 0, 2);
    if (offset_ < bytes) return true;
    offset_ = 0;
    if (++array_ == footprint_.count) array_ = 0, ++item_;
    return true;
  }

 private:
  static constexpr int64_t kMostBytes = 1 << 20;  // more would only push itself out of the cache
  Footprint footprint_;
  int item_ = 0, end_item_ = 0, array_ = 0;
  int64_t offset_ = 0, budget_ = 0;
};

// Predicts that each product is followed by the one that followed it last time.
class Succession {
 public:
  // Notes that a product runs now, and returns its successor's footprint, which it keeps in `next`.
  Footprint visit(const Footprint& footprint, const std::shared_ptr<Footprint>& next) {
    // It is only a hint, so nobody waits: after a fork, the holder may be gone.
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return {};
    if (awaited_) *awaited_ = footprint;
    awaited_ = next;
    return *next;
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<Footprint> awaited_;
};

}  // namespace halfbyte
