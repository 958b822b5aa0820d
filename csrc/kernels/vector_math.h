// Arithmetic that is the same on every instruction set.
#pragma once

#include "../kernels.h"
#include HALFBYTE_SIMD_HEADER

#define HALFBYTE_UNROLL _Pragma("GCC unroll 16")

namespace halfbyte::HALFBYTE_ISA {

constexpr int kPanelRows = 2 * kLanes;
constexpr int kCacheLine = 64;
constexpr float kInfinity = __builtin_inff();

// One float for each of a panel's rows.
struct PanelRow {
  F32 halves[2];
};

// Not the standard library's: the linker could pick this instruction set's copy for all of them.
template <class T>
HALFBYTE_INLINE constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
HALFBYTE_INLINE constexpr T max(T a, T b) {
  return a > b ? a : b;
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<count>), for a count from 1 to kMost that is known only at run time.
template <int kMost, class Body>
HALFBYTE_INLINE void with_constant(int count, const Body& body) {
  if (count == kMost) return body(Constant<kMost>{});
  if constexpr (kMost > 1) with_constant<kMost - 1>(count, body);
}

HALFBYTE_INLINE F32 splat(float value) { return value - F32{}; }
HALFBYTE_INLINE I32 splat(int32_t value) { return value + I32{}; }
HALFBYTE_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }
HALFBYTE_INLINE F32 to_float(F32 value) { return value; }
HALFBYTE_INLINE F32 abs(F32 value) { return F32(I32(value) & 0x7fffffff); }

HALFBYTE_INLINE I32 lane_numbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I32>(kNumbers);
}

// The nearest integer, for magnitudes below 2^22: adding 1.5 * 2^23 leaves it in the low bits.
HALFBYTE_INLINE I32 nearest(F32 value) { return I32(U32(value + 0x1.8p23f) - 0x4b400000u); }

// A prefetch never faults, so its address may lie past the end of an allocation.
HALFBYTE_INLINE void prefetch(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0,
                     2);
}

// Combines the lanes in a fixed order, halving their number each time.
template <class Scalar, int kCount = kLanes, class Vector, class Combine>
HALFBYTE_INLINE Scalar reduce(Vector vector, const Combine& combine) {
  if constexpr (kCount == 2) {
    return combine(vector[0], vector[1]);
  } else {
    typedef Scalar Half __attribute__((vector_size(2 * kCount)));
    const char* bytes = reinterpret_cast<const char*>(&vector);
    const Half combined = combine(load<Half>(bytes), load<Half>(bytes + sizeof(Half)));
    return reduce<Scalar, kCount / 2>(combined, combine);
  }
}

HALFBYTE_INLINE float sum_of(F32 v) {
  return reduce<float>(v, [](auto a, auto b) { return a + b; });
}
HALFBYTE_INLINE float max_of(F32 v) {
  return reduce<float>(v, [](auto a, auto b) { return max(a, b); });
}

HALFBYTE_INLINE bool any(I32 v) {
  return reduce<int32_t>(v, [](auto a, auto b) { return a | b; });
}

// The first `count` floats at `from`, or a whole vector if there are more.
HALFBYTE_INLINE F32 load_some(const float* from, int count, float filler = 0) {
  if (count >= kLanes) return load<F32>(from);
  F32 vector = splat(filler);
  for (int i = 0; i < count; ++i) vector[i] = from[i];
  return vector;
}

HALFBYTE_INLINE void store_some(float* to, int count, F32 vector) {
  if (count >= kLanes) return store(to, vector);
  for (int i = 0; i < count; ++i) to[i] = vector[i];
}

// Within 2 units in the last place from -87 to 88; zero below, and NaN stays NaN.
HALFBYTE_INLINE F32 exp(F32 x) {
  const F32 bounded = min(splat(88.0f), max(splat(-87.0f), x));
  const I32 power = nearest(bounded * 1.44269504f);
  const F32 n = to_float(power);
  const F32 r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
  F32 series = splat(1.0f / 5040);
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  HALFBYTE_UNROLL for (const float term : kTerms) series = fma(series, r, splat(term));
  return x < -87.0f ? F32{} : series * F32(U32(power + 127) << 23);
}

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
struct Float8 {
  uint8_t bits;
};
struct PowerOfTwo {  // 2^(bits - 127)
  uint8_t bits;
};

HALFBYTE_INLINE F32 load_floats(const PowerOfTwo* p) {
  return F32(max(widen(&p->bits) << 23, splat(1 << 22)));  // the least is subnormal
}

HALFBYTE_INLINE F32 load_floats(const float* p) { return load<F32>(p); }
HALFBYTE_INLINE F32 load_floats(const Float16* p) { return widen_half(p); }
HALFBYTE_INLINE F32 load_floats(const BFloat16* p) { return F32(U32(widen(&p->bits)) << 16); }

// An e4m3 number's bits, moved into float16's fields, are that number over 256, subnormal or not.
constexpr float kFloat8Unit = 256;

HALFBYTE_INLINE F32 load_float8_in_units(const Float8* p) {
  const auto halves = widen_to_16(reinterpret_cast<const int8_t*>(p)) << 7 & 0xbfff;
  return widen_half(&halves);
}

HALFBYTE_INLINE F32 load_floats(const Float8* p) { return load_float8_in_units(p) * kFloat8Unit; }

template <class Integer>
HALFBYTE_INLINE F32 load_floats(const Integer* p) {
  return to_float(widen(p));
}

// Call body(typed pointer).
template <class Body>
HALFBYTE_INLINE void with_dense_type(Type type, const void* data, const Body& body) {
  if (type == Type::kFloat16) return body(static_cast<const Float16*>(data));
  if (type == Type::kBFloat16) return body(static_cast<const BFloat16*>(data));
  body(static_cast<const float*>(data));
}

template <class Body>
HALFBYTE_INLINE void with_type(Type type, const void* data, const Body& body) {
  if (type == Type::kUInt8) return body(static_cast<const uint8_t*>(data));
  if (type == Type::kInt8) return body(static_cast<const int8_t*>(data));
  if (type == Type::kFloat8) return body(static_cast<const Float8*>(data));
  if (type == Type::kPowerOfTwo) return body(static_cast<const PowerOfTwo*>(data));
  with_dense_type(type, data, body);
}

}  // namespace halfbyte::HALFBYTE_ISA
