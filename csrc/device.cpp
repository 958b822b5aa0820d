#include "device.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace halfbyte {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
              "checkpoints and panels are little-endian");

// clang-format off
namespace portable { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx_vnni { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512_vnni { extern const Kernels kKernels; }
namespace amx { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
// clang-format on

namespace {

// An emulation runs on any processor, and only Linux is asked for AMX.
#if defined(HALFBYTE_EMULATE) || !defined(__linux__)
#undef HALFBYTE_HAS_AMX
#endif

#ifdef __x86_64__
// Not every compiler can ask about the newer extensions by name.
struct ExtendedFeatures {
  explicit ExtendedFeatures(int subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
  bool has_avx_vnni() const { return eax >> 4 & 1; }            // in subleaf 1
  bool has_int8_tiles() const { return (edx >> 24 & 3) == 3; }  // in subleaf 0
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};
#endif

#ifdef HALFBYTE_HAS_AMX
// As in Linux's asm/prctl.h, whose older versions lack them.
constexpr int kGetSupportedState = 0x1021, kRequestState = 0x1023, kTileData = 18;

[[maybe_unused]] bool has_amx() {
  uint64_t states = 0;
  return ExtendedFeatures(0).has_int8_tiles() &&
         syscall(SYS_arch_prctl, kGetSupportedState, &states) == 0 && states >> kTileData & 1;
}
#endif

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(HALFBYTE_ONLY)
  return {&HALFBYTE_ONLY::kKernels};
#elif defined(__x86_64__)
  // Every processor with AVX2 has F16C, which not every compiler can ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      found.push_back(&avx512_vnni::kKernels);
#ifdef HALFBYTE_HAS_AMX
      // Second, and so only on request, until it has been timed on hardware.
      if (has_amx()) found.push_back(&amx::kKernels);
#endif
    }
    found.push_back(&avx512::kKernels);
  }
#ifdef HALFBYTE_HAS_AVX_VNNI
  if (has_avx2 && ExtendedFeatures(1).has_avx_vnni()) found.push_back(&avx_vnni::kKernels);
#endif
  if (has_avx2) found.push_back(&avx2::kKernels);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon::kKernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(&neon::kKernels);
#endif
  found.push_back(&portable::kKernels);
  return found;
}

Device::Device(const Kernels& kernels, int threads) : kernels(kernels), pool(threads) {
#ifdef HALFBYTE_HAS_AMX
  // Tiles make every signal's stack frame larger, so Linux wants a process to ask for them.
  if (&kernels == &amx::kKernels && syscall(SYS_arch_prctl, kRequestState, kTileData) != 0)
    throw NotPermitted("Linux does not let this process use AMX");
#endif
}

double Device::measure_bandwidth(size_t bytes) {
  constexpr int64_t kPiece = 1 << 16;
  const int64_t pieces = ceil_div(bytes, kPiece);
  const Pages pages(pieces * kPiece, Pages::kHuge);
  pool.for_ranges(pieces, [&](int64_t begin, int64_t end) {
    std::memset(pages.data() + begin * kPiece, 1, (end - begin) * kPiece);
  });
  double best = 0;
  for (int pass = 0; pass < 5; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    pool.for_ranges(pieces, [&](int64_t begin, int64_t end) {
      kernels.read_through(pages.data() + begin * kPiece, (end - begin) * kPiece);
    });
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, pages.bytes() / seconds.count());
  }
  return best;
}

}  // namespace halfbyte
