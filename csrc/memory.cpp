#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

#include "kernels.h"

namespace halfbyte {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kSlab = size_t{256} << 20;
constexpr size_t kCacheLine = 64;
#ifdef __linux__
constexpr int kGiveBack = MADV_DONTNEED;
#else
constexpr int kGiveBack = MADV_FREE;  // there, the other keeps the pages' contents
#endif

}  // namespace

Pages::Pages(size_t bytes, Size size) : bytes_(bytes), mapped_(bytes + kHugePage) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  mapping_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ = reinterpret_cast<uint8_t*>(round_up(reinterpret_cast<size_t>(mapping_), kHugePage));
#ifdef MADV_HUGEPAGE
  madvise(mapping_, mapped_, size == kHuge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#else
  static_cast<void>(size);
#endif
}

Pages::~Pages() { munmap(mapping_, mapped_); }

void Pages::release(size_t offset, size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE);
  const size_t begin = round_up(offset, page), end = (offset + bytes) / page * page;
  if (begin < end) madvise(data_ + begin, end - begin, kGiveBack);
}

std::shared_ptr<uint8_t> Arena::allocate(size_t bytes) {
  bytes = round_up(bytes, kCacheLine);
#ifdef __SANITIZE_ADDRESS__
  // One allocation each, so that the sanitizer sees where they end.
  return {new (std::align_val_t{kCacheLine}) uint8_t[bytes](),
          [](uint8_t* data) { operator delete[](data, std::align_val_t{kCacheLine}); }};
#endif
  const std::lock_guard lock(mutex_);
  if (!slab_ || used_ + bytes > slab_->bytes()) {
    slab_ = std::make_shared<Pages>(std::max(bytes, kSlab), Pages::kHuge);
    used_ = 0;
  }
  used_ += bytes;
  return {slab_, slab_->data() + used_ - bytes};
}

void* scratch(Scratch use, size_t bytes) {
  struct alignas(kCacheLine) Line {
    uint8_t bytes[kCacheLine];
  };
  struct Buffer {
    std::unique_ptr<Line[]> lines;
    size_t count = 0;
  };
  thread_local Buffer buffers[static_cast<int>(Scratch::kCount)];
  Buffer& buffer = buffers[static_cast<int>(use)];
  if (const size_t count = ceil_div(bytes, kCacheLine); count > buffer.count) {
    buffer.lines.reset(new Line[count]);
    buffer.count = count;
  }
  return buffer.lines.get();
}

}  // namespace halfbyte
