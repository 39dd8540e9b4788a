// The instructions of a CPU with AMX in plain C++, in place of the product's header.
#pragma once

#define VECTOR_BYTES 64
#define HAS_BF16_DOT 1
#define HAS_AMX 1
#define HAS_FAST_SUBNORMALS false

#include "runtime/native/vectors.h"

#undef UNROLL  // Unrolled tiles would take this build minutes.
#define UNROLL

namespace native {

typedef _Float16 Float16s __attribute__((vector_size(VECTOR_BYTES / 2)));

INLINE Halves widen_bytes(const void* from) { return __builtin_convertvector(read<Bytes>(from), Halves); }
INLINE Halves narrow(Words x) { return __builtin_convertvector(x, Halves); }
INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }
INLINE Ints load_bytes(const uint8_t* from) { return Ints(widen(widen_bytes(from))); }
inline Floats from_f16(Halves x) { return __builtin_convertvector(Float16s(x), Floats); }
inline Halves to_f16(Floats x) { return Halves(__builtin_convertvector(x, Float16s)); }

__attribute__((noinline)) inline Floats fma(Floats a, Floats b, Floats c) {
  for (int i = 0; i < LANES; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

INLINE Floats dot_pairs(Floats sums, Words a, Words b) { return fma(even(a), even(b), fma(odd(a), odd(b), sums)); }

inline Floats permute(Floats x, Ints lanes) {
  Floats picked;
  for (int i = 0; i < LANES; ++i) picked[i] = x[lanes[i]];
  return picked;
}

__attribute__((noinline)) inline Words look_up(Words table, Words bytes) {
  auto *entries = reinterpret_cast<uint8_t*>(&table), *each = reinterpret_cast<uint8_t*>(&bytes);
  for (int i = 0; i < VECTOR_BYTES; ++i) each[i] = entries[i / 16 * 16 + each[i]];
  return bytes;
}

}  // namespace native
