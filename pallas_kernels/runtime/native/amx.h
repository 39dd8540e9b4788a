// Intel's tile registers, all eight as 16 rows of 64 bytes. Tile numbers must be literals, and strides are in bytes.
// TILE_DOT(c, a, b) adds to c's floats the product of a's rows of 32 bfloat16 and b's 16 rows of 16 pairs.
#pragma once

#include "runtime/native/simd.h"

namespace native {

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

}  // namespace native
