// What differs between instruction sets. Intrinsics stand only where a compiler would not find the instruction.
// `permute` gives `x[lanes]`. `look_up` gives each byte's entry, from 0 to 15, in a table that repeats every 16 bytes.
// `dot_pairs` adds the products of each word's two bfloat16 pairs.
#pragma once

#if defined(__AVX512F__)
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

#include "runtime/native/vectors.h"

namespace native {

#ifdef X86
#define HAS_FAST_SUBNORMALS __builtin_cpu_is("amd")
#if VECTOR_BYTES == 64
#define HALF_REGISTER __m256i
INLINE __m128i byte_register(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
INLINE Halves widen_bytes(const void* from) { return Halves(_mm256_cvtepu8_epi16(byte_register(from))); }
INLINE Halves narrow(Words x) { return Halves(_mm512_cvtepi32_epi16(__m512i(x))); }
INLINE Floats permute(Floats x, Ints lanes) { return _mm512_permutexvar_ps(__m512i(lanes), x); }
INLINE Words look_up(Words table, Words bytes) { return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(bytes))); }
#else
#define HALF_REGISTER __m128i
INLINE __m128i byte_register(const void* from) { return _mm_loadl_epi64(static_cast<const __m128i*>(from)); }
INLINE Halves widen_bytes(const void* from) { return Halves(_mm_cvtepu8_epi16(byte_register(from))); }
INLINE Halves narrow(Words x) {
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
}
INLINE Floats permute(Floats x, Ints lanes) { return _mm256_permutevar8x32_ps(x, __m256i(lanes)); }
INLINE Words look_up(Words table, Words bytes) { return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(bytes))); }
#endif
INLINE Floats fma(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE Ints load_bytes(const uint8_t* from) { return Ints(X86(cvtepu8_epi32)(byte_register(from))); }
INLINE Words widen(Halves x) { return Words(X86(cvtepu16_epi32)(HALF_REGISTER(x))); }
INLINE Floats from_f16(Halves x) { return X86(cvtph_ps)(HALF_REGISTER(x)); }
INLINE Halves to_f16(Floats x) { return Halves(X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT)); }
#if HAS_BF16_DOT
INLINE Floats dot_pairs(Floats sums, Words a, Words b) { return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b)); }
#endif
#else
#define HAS_FAST_SUBNORMALS true
INLINE Halves widen_bytes(const void* from) { return __builtin_convertvector(read<Bytes>(from), Halves); }
INLINE Halves narrow(Words x) { return __builtin_convertvector(x, Halves); }
INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }
INLINE Ints load_bytes(const uint8_t* from) { return Ints(widen(widen_bytes(from))); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats from_f16(Halves x) { return vcvt_f32_f16(float16x4_t(x)); }
INLINE Halves to_f16(Floats x) { return Halves(vcvt_f16_f32(x)); }
INLINE Words look_up(Words table, Words bytes) { return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(bytes))); }
inline Floats permute(Floats x, Ints lanes) {
  Floats picked;
  for (int i = 0; i < LANES; ++i) picked[i] = x[lanes[i]];
  return picked;
}
#endif

}  // namespace native
