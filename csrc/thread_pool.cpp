#include "thread_pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace halfbyte {
namespace {

// Long enough to span the Python between two steps, short enough that an idle server sleeps.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

std::atomic<int> forks{0};
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { ++forks; });

// Spins for a few microseconds, then offers the core to whoever else wants it.
template <class Condition>
bool spin_briefly(const Condition& met) {
  for (int i = 0; i < 256; ++i) {
    if (met()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

struct alignas(8) Range {
  uint32_t begin, end;
};

// The part of one thread's share that nobody has claimed. Claims halve it, from the front for its
// owner and from the back for others, so they are long at first and the threads finish together.
struct alignas(64) Share {
  std::atomic<Range> unclaimed{{0, 0}};
  static_assert(std::atomic<Range>::is_always_lock_free);

  // Returns an empty range if nothing is left.
  Range claim(bool as_owner) {
    for (Range left = unclaimed; left.begin < left.end;) {
      const uint32_t size = (left.end - left.begin + 1) / 2;
      const uint32_t cut = as_owner ? left.begin + size : left.end - size;
      const Range front{left.begin, cut}, back{cut, left.end};
      if (unclaimed.compare_exchange_weak(left, as_owner ? back : front))
        return as_owner ? front : back;
    }
    return {0, 0};
  }
};

}  // namespace

// A loop is over when its items are done, not when every worker has looked at it, so a worker
// that the system has set aside holds nobody up.
struct ThreadPool::Crew {
  explicit Crew(int threads) : shares(threads) {
    try {
      for (int i = 1; i < threads; ++i) workers.emplace_back([this, i] { serve(i); });
    } catch (...) {
      dismiss();
      throw;
    }
  }

  ~Crew() { dismiss(); }

  void dismiss() {
    {
      const std::lock_guard lock(mutex);
      stopping = true;
    }
    wake.notify_all();
    for (std::thread& worker : workers) worker.join();
  }

  void serve(int thread) {
    ReadAhead read_ahead;
    uint64_t seen = 0;
    const auto wanted = [&] { return loops != seen || stopping; };
    while (!stopping) {
      while (!wanted() && read_ahead.advance()) {
      }
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (!spin_briefly(wanted)) {
        if (std::chrono::steady_clock::now() < deadline) continue;
        std::unique_lock lock(mutex);
        ++sleepers;
        wake.wait(lock, wanted);
        --sleepers;
      }
      seen = loops;
      work(thread, &read_ahead);
    }
  }

  // A loop's description is read only after a claim, which keeps that loop from ending.
  void work(size_t thread, ReadAhead* read_ahead) {
    for (size_t i = 0; i < shares.size(); ++i) {
      Share& share = shares[(thread + i) % shares.size()];
      int64_t done = 0;
      for (Range range; range = share.claim(i == 0), range.begin < range.end;) {
        try {
          call(context, range.begin, range.end);
        } catch (...) {
          const std::lock_guard lock(mutex);
          failure = std::current_exception();
        }
        done += range.end - range.begin;
      }
      if (done == 0) continue;
      if (upcoming && read_ahead) {
        const Range next = share_of(upcoming->items, thread);
        std::exchange(read_ahead, nullptr)->start(*upcoming, next.begin, next.end);
      }
      unfinished -= done;
    }
  }

  Range share_of(int64_t count, size_t thread) const {
    return {uint32_t(count * thread / shares.size()),
            uint32_t(count * (thread + 1) / shares.size())};
  }

  const int born_at_fork = forks;
  std::vector<Share> shares;
  std::vector<std::thread> workers;
  std::mutex one_loop, mutex;
  std::condition_variable wake;
  std::exception_ptr failure;
  std::atomic<int> sleepers{0};
  alignas(64) std::atomic<int64_t> unfinished{0};
  alignas(64) std::atomic<uint64_t> loops{0};
  std::atomic<bool> stopping{false};
  const void* context = nullptr;
  Call call = nullptr;
  const Footprint* upcoming = nullptr;
};

ThreadPool::ThreadPool(int threads) : threads_(threads), crew_(new Crew(threads)) {}

ThreadPool::~ThreadPool() {
  if (Crew* crew = crew_; crew->born_at_fork == forks) delete crew;
}

// A forked child has none of the old crew's threads, so that crew can only be abandoned.
ThreadPool::Crew& ThreadPool::own_crew() {
  Crew* crew = crew_;
  if (crew->born_at_fork == forks) return *crew;
  auto fresh = std::make_unique<Crew>(threads_);
  return crew_.compare_exchange_strong(crew, fresh.get()) ? *fresh.release() : *crew;
}

void ThreadPool::run(int64_t count, const Footprint* upcoming, const void* context, Call call) {
  if (threads_ == 1 || count <= 1) return call(context, 0, count);
  Crew& crew = own_crew();
  const std::lock_guard one_loop(crew.one_loop);
  crew.context = context;
  crew.call = call;
  crew.upcoming = upcoming;
  crew.unfinished = count;
  for (int i = 0; i < threads_; ++i) {
    crew.shares[i].unclaimed.store(crew.share_of(count, i), std::memory_order_release);
  }
  ++crew.loops;
  if (crew.sleepers > 0) {
    const std::lock_guard lock(crew.mutex);
    crew.wake.notify_all();
  }
  crew.work(0, nullptr);
  while (!spin_briefly([&] { return crew.unfinished == 0; })) {
  }
  if (crew.failure) std::rethrow_exception(std::exchange(crew.failure, nullptr));
}

}  // namespace halfbyte
