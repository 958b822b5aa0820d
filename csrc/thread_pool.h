// Threads that share one loop at a time with their caller.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "read_ahead.h"

namespace halfbyte {

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls body(begin, end) on ranges that together cover [0, count), which is below 2^32. Each
  // thread walks through a share of its own, so that memory streams, and then helps with others'.
  // Until the next loop, they prefetch their shares of `upcoming`.
  template <class Body>
  void for_ranges(int64_t count, const Body& body, const Footprint* upcoming = nullptr) {
    run(count, upcoming, &body, [](const void* context, int64_t begin, int64_t end) {
      (*static_cast<const Body*>(context))(begin, end);
    });
  }

  // Calls body(i) for each i in [0, count); on the caller alone if `cost`, the loop's rough total
  // of float operations, would not pay for moving the data to another core.
  template <class Body>
  void for_each(int64_t count, int64_t cost, const Body& body) {
    const auto range = [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body(i);
    };
    cost < kWorthSharing ? range(0, count) : for_ranges(count, range);
  }

 private:
  static constexpr int64_t kWorthSharing = 1 << 15;
  using Call = void (*)(const void*, int64_t, int64_t);
  struct Crew;

  void run(int64_t count, const Footprint* upcoming, const void* context, Call call);
  Crew& own_crew();

  int threads_;
  std::atomic<Crew*> crew_;
};

}  // namespace halfbyte
