// What kernels do with vectors, alike on every instruction set.
#pragma once

#include <type_traits>
#include <utility>

#include "runtime/native/instructions.h"

namespace native {

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const bf16* from) { return even(widen(read<Halves>(from))); }
INLINE Floats load(const f16* from) { return from_f16(read<Halves>(from)); }
INLINE Floats load(const fp8* from) {  // Its bits are those of a float16 that is 256 times smaller.
  Halves code = widen_bytes(from), size = code & 0x7F;
  return from_f16((code & 0x80) << 8 | size << 7 | Halves(size == 0x7F)) * 256.0f;
}

// Each rounds to the nearest, with ties to even, and keeps a NaN.
INLINE void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
INLINE void store(f16* to, Floats x) {
  Halves rounded = to_f16(x);
  std::memcpy(to, &rounded, sizeof rounded);
}
INLINE void store(bf16* to, Floats x) {
  Words word = Words(x);
  Halves rounded = narrow((x == x ? word + 0x7FFF + (word >> 16 & 1) : word | 0x400000) >> 16);
  std::memcpy(to, &rounded, sizeof rounded);
}
INLINE void store(fp8* to, Floats x) {  // of numbers within its range
  Words size = Words(x) & 0x7FFFFFFF;
  Words normal = ((size + 0x7FFFF + (size >> 20 & 1)) >> 20) - (120 << 3);
  Words tiny = Words(Floats(size) + 0x1p14f) & 0xF;  // The sum's last place is worth 2 ** -9.
  Words code = x == x ? (Floats(size) < 0x1p-6f ? tiny : normal) : Words{} + 0x7F;
  Bytes rounded = __builtin_convertvector(narrow(code | (Words(x) >> 24 & 0x80)), Bytes);
  std::memcpy(to, &rounded, sizeof rounded);
}

// These touch only the first `count` elements, or LANES if that is fewer. The other lanes load as zeros.
template <class T> INLINE Floats load(const T* from, int64_t count) {
  if (__builtin_expect(count >= LANES, 1)) return load(from);
  T part[LANES] = {};
  std::memcpy(part, from, (count > 0 ? count : 0) * sizeof(T));
  return load(part);
}

template <class T> INLINE void store(T* to, Floats x, int64_t count) {
  if (__builtin_expect(count >= LANES, 1)) return store(to, x);
  T part[LANES];
  store(part, x);
  std::memcpy(to, part, (count > 0 ? count : 0) * sizeof(T));
}

template <class From, class To> INLINE void convert(const From* from, To* to, int64_t count) {
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) store(to + i, load(from + i));
  if (i < count) store(to + i, load(from + i, count - i), count - i);
}

using EachLane = std::make_integer_sequence<int, LANES>;
template <int... I> INLINE Ints lane_numbers(std::integer_sequence<int, I...>) { return Ints{I...}; }
INLINE Ints lane_numbers() { return lane_numbers(EachLane{}); }

// The even runs of RUN lanes, or the odd ones, from `a` and `b` in turn.
template <int RUN, bool ODD, int... I> INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, ((I & RUN ? LANES + I - RUN : I) + ODD * RUN)...);
#else
  return __builtin_shuffle(a, b, Ints{((I & RUN ? LANES + I - RUN : I) + ODD * RUN)...});
#endif
}

// The even lanes of `a` and then of `b`, or the odd ones.
template <bool ODD, int... I> INLINE Floats unzip(Floats a, Floats b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * I + ODD)...);
#else
  return __builtin_shuffle(a, b, Ints{(2 * I + ODD)...});
#endif
}

template <int RUN = LANES / 2> INLINE void transpose(Floats* rows) {  // of LANES rows
  UNROLL for (int i = 0; i < LANES; ++i) {
    if (i & RUN) continue;
    Floats a = rows[i], b = rows[i + RUN];
    rows[i] = interleave<RUN, false>(a, b, EachLane{});
    rows[i + RUN] = interleave<RUN, true>(a, b, EachLane{});
  }
  if constexpr (RUN > 1) transpose<RUN / 2>(rows);
}

template <int RUN = LANES / 2, class Combine> INLINE float reduce(Floats x, Combine combine) {
  x = combine(x, interleave<RUN, true>(x, x, EachLane{}));
  if constexpr (RUN > 1) return reduce<RUN / 2>(x, combine);
  return x[0];
}

INLINE float sum(Floats x) { return reduce(x, [](Floats a, Floats b) { return a + b; }); }
INLINE float largest(Floats x) { return reduce(x, [](Floats a, Floats b) { return max(a, b); }); }

// Within two units in the last place. It is 0 below -87, and infinite above 88.
INLINE Floats exp(Floats x) {
  constexpr float ROUNDER = 0x1.8p23f + 127;  // Adding it leaves a biased exponent in the lowest bits.
  Floats shifted = fma(x, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
  Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x)), series = splat(1.38368283e-3f);
  constexpr float TERMS[] = {8.37481581e-3f, 4.16682251e-2f, 1.66664198e-1f, 4.99999921e-1f, 1.0f, 1.0f};
  UNROLL for (float term : TERMS) series = fma(series, r, splat(term));
  Floats result = series * Floats(Words(shifted) << 23);
  return x < -87.0f ? Floats{} : x > 88.0f ? splat(INFINITE) : result;
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

}  // namespace native
