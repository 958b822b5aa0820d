#include "thread_pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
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

}  // namespace

// A loop is over when its items are done, not when every worker has looked at it, so a worker
// that the system has set aside holds nobody up.
struct ThreadPool::Crew {
  explicit Crew(int threads) : shares(2 * threads) {
    try {
      for (int i = 1; i < threads; ++i) workers.emplace_back([this] { serve(); });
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

  void serve() {
    const auto wanted = [this] { return unclaimed > 0 || stopping; };
    while (!stopping) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (!spin_briefly(wanted)) {
        if (std::chrono::steady_clock::now() < deadline) continue;
        std::unique_lock lock(mutex);
        ++sleepers;
        wake.wait(lock, wanted);
        --sleepers;
      }
      work();
    }
  }

  // `call` and `context` are read only after a claim, which keeps their loop from ending.
  void work() {
    for (int64_t end = unclaimed; end > 0; end = unclaimed) {
      const int64_t begin = end - (end + shares - 1) / shares;
      if (!unclaimed.compare_exchange_weak(end, begin)) continue;
      try {
        call(context, begin, end);
      } catch (...) {
        const std::lock_guard lock(mutex);
        failure = std::current_exception();
      }
      unfinished -= end - begin;
    }
  }

  const int born_at_fork = forks;
  const int shares;
  std::vector<std::thread> workers;
  std::mutex one_loop, mutex;
  std::condition_variable wake;
  std::exception_ptr failure;
  std::atomic<int> sleepers{0};
  alignas(64) std::atomic<int64_t> unclaimed{0};
  std::atomic<int64_t> unfinished{0};
  std::atomic<bool> stopping{false};
  const void* context = nullptr;
  Call call = nullptr;
};

ThreadPool::ThreadPool(int threads) : threads_(threads), crew_(std::make_unique<Crew>(threads)) {}

ThreadPool::~ThreadPool() {
  if (crew_->born_at_fork != forks) static_cast<void>(crew_.release());
}

// A forked child has none of the old crew's threads, so that crew can only be abandoned.
void ThreadPool::replace_crew_after_fork() {
  if (crew_->born_at_fork == forks) return;
  auto fresh = std::make_unique<Crew>(threads_);
  static_cast<void>(crew_.release());
  crew_ = std::move(fresh);
}

void ThreadPool::run(int64_t count, const void* context, Call call) {
  if (threads_ == 1 || count <= 1) return call(context, 0, count);
  replace_crew_after_fork();
  Crew& crew = *crew_;
  const std::lock_guard one_loop(crew.one_loop);
  crew.context = context;
  crew.call = call;
  crew.unfinished = count;
  crew.unclaimed = count;
  if (crew.sleepers > 0) {
    const std::lock_guard lock(crew.mutex);
    crew.wake.notify_all();
  }
  crew.work();
  while (!spin_briefly([&] { return crew.unfinished == 0; })) {
  }
  if (crew.failure) std::rethrow_exception(std::exchange(crew.failure, nullptr));
}

}  // namespace halfbyte
