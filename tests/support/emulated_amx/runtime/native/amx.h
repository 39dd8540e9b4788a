// AMX's tiles in plain C++, in place of the product's header.
#pragma once

#include "runtime/native/simd.h"

namespace native {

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

}  // namespace native
