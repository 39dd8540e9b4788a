// Intel's tile registers, all eight as 16 rows of 64 bytes. Tile numbers must be literals, and strides are in bytes.
// TILE_DOT(c, a, b) adds to c's floats the product of a's rows of 32 bfloat16 and b's 16 rows of 16 pairs.
#pragma once

#include "runtime/native/simd.h"

namespace native {

#ifdef EMULATED
inline thread_local Words tile_rows[8][16];
inline thread_local bool has_tiles = false;

struct Tiles {
  Tiles() { has_tiles = true; }
  ~Tiles() { has_tiles = false; }
};

inline Words* tile(int number) {
  if (!has_tiles) __builtin_trap();  // as the hardware does
  return tile_rows[number];
}

inline void tile_load(Words* rows, const void* from, int64_t stride) {
  for (int i = 0; i < 16; ++i) rows[i] = load_words(static_cast<const char*>(from) + i * stride);
}

inline void tile_store(const Words* rows, void* to, int64_t stride) {
  for (int i = 0; i < 16; ++i) std::memcpy(static_cast<char*>(to) + i * stride, rows + i, sizeof(Words));
}

inline void tile_dot(Words* c, const Words* a, const Words* b) {
  for (int i = 0; i < 16; ++i)
    for (int k = 0; k < 16; ++k) c[i] = Words(dot_pairs(Floats(c[i]), Words{} + a[i][k], b[k]));
}

#define TILE_ZERO(t) std::memset(tile(t), 0, 16 * sizeof(Words))
#define TILE_LOAD(t, from, stride) tile_load(tile(t), from, stride)
#define TILE_STORE(t, to, stride) tile_store(tile(t), to, stride)
#define TILE_DOT(c, a, b) tile_dot(tile(c), tile(a), tile(b))
#else
// GCC's intrinsics do not say which memory they read, so earlier stores must be forced out.
#define FLUSH_STORES() asm volatile("" ::: "memory")

// A thread may use the tiles while one of these lives.
struct Tiles {
  Tiles() {
    alignas(64) uint8_t config[64] = {1};
    for (int t = 0; t < 8; ++t) config[16 + 2 * t] = 64, config[48 + t] = 16;
    asm volatile("ldtilecfg %0" ::"m"(config) : "memory");
  }
  ~Tiles() { _tile_release(); }
};

#define TILE_ZERO(t) _tile_zero(t)
#define TILE_LOAD(t, from, stride) do { FLUSH_STORES(); _tile_loadd(t, from, stride); } while (0)
#define TILE_STORE(t, to, stride) _tile_stored(t, to, stride)
#define TILE_DOT(c, a, b) _tile_dpbf16ps(c, a, b)
#endif

}  // namespace native
