// Threads that share one loop at a time with their caller.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace halfbyte {

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls body(begin, end) on ranges that together cover [0, count). Ranges shrink as the loop
  // goes: long ones keep memory streaming, short ones let the threads finish together.
  template <class Body>
  void for_ranges(int64_t count, const Body& body) {
    run(count, &body, [](const void* context, int64_t begin, int64_t end) {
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

  void run(int64_t count, const void* context, Call call);
  void replace_crew_after_fork();

  int threads_;
  std::unique_ptr<Crew> crew_;
};

}  // namespace halfbyte
