// Vectors of kLanes 32-bit lanes, which the including header has defined. Arithmetic on them is
// the compiler's; an instruction set's header adds only what the compiler would do badly:
//
//   fma(a, b, c)             a * b + c
//   widen(pointer)           kLanes small integers, one a lane
//   widen_to_16(pointer)     kLanes signed bytes as U16
//   widen_half(pointer)      kLanes float16 values
//   gather(base, offsets)    4 bytes from each byte offset
//   lookup(table, indices)   bytewise, in a table of 16 that fills each 16 bytes of its vector
//   lookup_words(t, p, out)  out[i] is the word of table t for index i of each lane of the vector
//                            at p, whose lanes hold 2 or 4 indices, as many as `out` has vectors
//   dot(codes, inputs)       unsigned times signed bytes, summed within each lane into a Dot
//   dot(sum, codes, inputs)  the same, added to a Dot
//   add_scaled(sum, dot, m)  a GroupSum plus a Dot times n, where m is multiplier_for(n)
//   dot_depth(bits)          how many dots of codes that wide a Dot holds; 0 if not even one
//   tile_tokens(long_groups) how many tokens an integer product takes through a panel at once
#pragma once

namespace halfbyte::HALFBYTE_ISA {

constexpr int kVectorBytes = 4 * kLanes;

using F32 = float __attribute__((vector_size(kVectorBytes)));
using I32 = int32_t __attribute__((vector_size(kVectorBytes)));
using U32 = uint32_t __attribute__((vector_size(kVectorBytes)));
using U16 = uint16_t __attribute__((vector_size(2 * kLanes)));

// VNNI's first dot product of a block adds to any number as cheaply as to zero.
#ifdef HALFBYTE_VNNI
constexpr bool kDotsHaveStarts = true;
#else
constexpr bool kDotsHaveStarts = false;
#endif

#define HALFBYTE_INLINE inline __attribute__((always_inline))

template <class Vector>
HALFBYTE_INLINE Vector load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
HALFBYTE_INLINE void store(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

// Returns index i of the kCount that share a lane.
template <int kCount>
HALFBYTE_INLINE size_t index_in(size_t lane, int i) {
  return lane >> 32 / kCount * i & ((1u << 32 / kCount) - 1);
}

// Stops the compiler from regrouping a chain of integer additions into a tree, which spills.
template <class Vector>
HALFBYTE_INLINE void keep_in_order([[maybe_unused]] Vector& sum) {
#if defined(__x86_64__) && !defined(HALFBYTE_SIMDE)
  asm("" : "+v"(sum));
#elif defined(__aarch64__)
  asm("" : "+w"(sum));
#endif
}

// Each half of a lane sums two products a dot. Eight dots of 4-bit codes always fit in 16 bits;
// four of 6 or 7 bits do once the inputs are scaled to make sure (see peak_for_16_bit_sums).
constexpr int depth_of_16_bit_sums(int bits) { return bits > 7 ? 0 : bits > 4 ? 4 : 8; }

}  // namespace halfbyte::HALFBYTE_ISA
