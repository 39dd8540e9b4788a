// Vectors of VECTOR_BYTES, on the compilers' vector extensions: + - * / < and ?: work on them.
// Nothing is contracted, so write `fma`.
#pragma once

#include <cstdint>
#include <cstring>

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

// The first and the second bfloat16 of each word.
INLINE Floats even(Words pairs) { return Floats(pairs << 16); }
INLINE Floats odd(Words pairs) { return Floats(pairs & 0xFFFF0000); }

}  // namespace native
