// Vectors as wide as the instruction set's, on the compilers' vector extensions: + - * / < and ?: work on them.
// Intrinsics stand only where a compiler would not find the instruction. Nothing is contracted, so write `fma`.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(EMULATED)  // The widest set's code on any machine, for tests.
#define VECTOR_BYTES 64
#define HAS_BF16_DOT 1
#define HAS_AMX 1
#elif defined(__AVX512F__)
#include <immintrin.h>
#define VECTOR_BYTES 64
#define X86(name) _mm512_##name
#define HAS_BF16_DOT __AVX512BF16__
#define HAS_AMX (__AMX_BF16__ || __AMXBF16__)
#elif defined(__AVX2__)
#include <immintrin.h>
#define VECTOR_BYTES 32
#define X86(name) _mm256_##name
#else
#include <arm_neon.h>
#define VECTOR_BYTES 16
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace native {

constexpr int LANES = VECTOR_BYTES / 4;
constexpr int REGISTERS = VECTOR_BYTES == 32 ? 16 : 32;
constexpr float INFINITE = __builtin_inff();

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t Halves __attribute__((vector_size(VECTOR_BYTES / 2)));
typedef uint8_t Bytes __attribute__((vector_size(VECTOR_BYTES / 4)));

struct bf16 { uint16_t bits; };
struct f16 { uint16_t bits; };
struct fp8 { uint8_t bits; };  // e4m3fn

template <class To> INLINE To read(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

template <class To, class From> INLINE To bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&from);
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }  // b if either is NaN
INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
INLINE Words load_words(const void* from) { return read<Words>(from); }

// What differs between instruction sets.
#ifdef X86
#if VECTOR_BYTES == 64
#define HALF_REGISTER __m256i
INLINE __m128i byte_register(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
INLINE Halves widen_bytes(const void* from) { return Halves(_mm256_cvtepu8_epi16(byte_register(from))); }
INLINE Halves narrow(Words x) { return Halves(_mm512_cvtepi32_epi16(__m512i(x))); }
#else
#define HALF_REGISTER __m128i
INLINE __m128i byte_register(const void* from) { return _mm_loadl_epi64(static_cast<const __m128i*>(from)); }
INLINE Halves widen_bytes(const void* from) { return Halves(_mm_cvtepu8_epi16(byte_register(from))); }
INLINE Halves narrow(Words x) {
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
}
#endif
INLINE Floats fma(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE Ints load_bytes(const uint8_t* from) { return Ints(X86(cvtepu8_epi32)(byte_register(from))); }
INLINE Words widen(Halves x) { return Words(X86(cvtepu16_epi32)(HALF_REGISTER(x))); }
INLINE Floats from_f16(Halves x) { return X86(cvtph_ps)(HALF_REGISTER(x)); }
INLINE Halves to_f16(Floats x) { return Halves(X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT)); }
#else
INLINE Halves widen_bytes(const void* from) { return __builtin_convertvector(read<Bytes>(from), Halves); }
INLINE Halves narrow(Words x) { return __builtin_convertvector(x, Halves); }
INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }
INLINE Ints load_bytes(const uint8_t* from) { return Ints(widen(widen_bytes(from))); }
#ifdef EMULATED
typedef _Float16 Float16s __attribute__((vector_size(VECTOR_BYTES / 2)));
inline Floats from_f16(Halves x) { return __builtin_convertvector(Float16s(x), Floats); }
inline Halves to_f16(Floats x) { return Halves(__builtin_convertvector(x, Float16s)); }
__attribute__((noinline)) inline Floats fma(Floats a, Floats b, Floats c) {
  for (int i = 0; i < LANES; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
#else
INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats from_f16(Halves x) { return vcvt_f32_f16(float16x4_t(x)); }
INLINE Halves to_f16(Floats x) { return Halves(vcvt_f16_f32(x)); }
#endif
#endif

// The first and the second bfloat16 of each word.
INLINE Floats even(Words pairs) { return Floats(pairs << 16); }
INLINE Floats odd(Words pairs) { return Floats(pairs & 0xFFFF0000); }

#if HAS_BF16_DOT
// Adds the products of each word's two bfloat16 pairs.
INLINE Floats dot_pairs(Floats sums, Words a, Words b) {
#ifdef EMULATED
  return fma(even(a), even(b), fma(odd(a), odd(b), sums));
#else
  return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
#endif
}
#endif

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

// `permute` gives `x[lanes]`. `look_up` gives each byte's entry, from 0 to 15, in a table that repeats every 16 bytes.
#if defined(X86) && VECTOR_BYTES == 64
INLINE Floats permute(Floats x, Ints lanes) { return _mm512_permutexvar_ps(__m512i(lanes), x); }
INLINE Words look_up(Words table, Words bytes) { return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(bytes))); }
#elif defined(X86)
INLINE Floats permute(Floats x, Ints lanes) { return _mm256_permutevar8x32_ps(x, __m256i(lanes)); }
INLINE Words look_up(Words table, Words bytes) { return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(bytes))); }
#else
inline Floats permute(Floats x, Ints lanes) {
  Floats picked;
  for (int i = 0; i < LANES; ++i) picked[i] = x[lanes[i]];
  return picked;
}
#ifdef EMULATED
__attribute__((noinline)) inline Words look_up(Words table, Words bytes) {
  auto *entries = reinterpret_cast<uint8_t*>(&table), *each = reinterpret_cast<uint8_t*>(&bytes);
  for (int i = 0; i < VECTOR_BYTES; ++i) each[i] = entries[i / 16 * 16 + each[i]];
  return bytes;
}
#else
INLINE Words look_up(Words table, Words bytes) { return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(bytes))); }
#endif
#endif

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
