// The method for bfloat16 on AMX. Rows of the weight are loaded into tiles as they lie, so tokens are the columns of
// the result. It serves one token too, since vectors would sum in another order.
#include "matmul/native.h"

#if HAS_AMX
#include "runtime/native/amx.h"

namespace native {
namespace {

constexpr int SIDE = 16, STEP = 32;  // A tile has 16 rows of 32 inputs, or 16 pairs of inputs for each of 16 tokens.

class OnTiles : public Method {
 public:
  explicit OnTiles(const Weights& weights) : inputs_(weights.inputs) {}

  int64_t bytes(int64_t tokens) const override { return round_up(tokens, SIDE) * inputs_ * 2; }

  // [tokens / 16, inputs / 2, 16] pairs. The columns of absent tokens may hold anything, as they meet no others.
  void prepare(const float* x, int64_t token, int64_t, uint8_t* prepared) const override {
    uint8_t* column = prepared + bytes(token / SIDE * SIDE) + token % SIDE * 4;
    for (int64_t at = 0; at < inputs_; at += SIDE) {
      bf16 rounded[SIDE];
      store(rounded, load(x + at));
      UNROLL for (int i = 0; i < SIDE; i += 2) std::memcpy(column + (at + i) / 2 * 64, rounded + i, 4);
    }
  }

  // Tiles 0 to 3 hold sums, 4 and 5 weights, and 6 and 7 inputs.
  void multiply(const Band& band, const uint8_t* prepared, int64_t tokens, float* sums) const override {
    const Tiles tiles;
    const int64_t stride = 2 * inputs_;
    for (int64_t token = 0; token < tokens; token += 2 * SIDE) {
      for (int64_t row = 0; row < band.rows; row += 2 * SIDE) {
        const bool more_tokens = token + SIDE < tokens, more_rows = row + SIDE < band.rows;
        TILE_ZERO(0); TILE_ZERO(1); TILE_ZERO(2); TILE_ZERO(3);
        for (int64_t at = 0; at < inputs_; at += STEP) {
          const uint8_t *w = band.values + row * stride + 2 * at, *x = prepared + bytes(token) + at / 2 * 64;
          TILE_LOAD(4, w, stride); TILE_LOAD(6, x, 64); TILE_DOT(0, 4, 6);
          if (more_rows) { TILE_LOAD(5, w + SIDE * stride, stride); TILE_DOT(1, 5, 6); }
          if (more_tokens) { TILE_LOAD(7, x + bytes(SIDE), 64); TILE_DOT(2, 4, 7); }
          if (more_rows && more_tokens) TILE_DOT(3, 5, 7);
        }
        Floats done[4][SIDE];
        TILE_STORE(0, done[0], 64); TILE_STORE(1, done[1], 64); TILE_STORE(2, done[2], 64); TILE_STORE(3, done[3], 64);
        for (int tile = 0; tile < 4; ++tile) {
          const int64_t first = token + tile / 2 * SIDE, at = row + tile % 2 * SIDE;
          if (first >= tokens || at >= band.rows) continue;
          transpose(done[tile]);
          for (int64_t i = 0; i < min(SIDE, tokens - first); ++i)
            store(sums + (first + i) * band.stride() + at, done[tile][i]);
        }
      }
    }
  }

 private:
  const int64_t inputs_;
};

}  // namespace

std::unique_ptr<Method> tile_method(const Weights& weights) {
  // Each half of the rows must be whole tiles.
  const bool fits = weights.rows % (2 * SIDE) == 0 && weights.inputs % STEP == 0;
  if (weights.code != Code::plain || weights.type != Type::bf16 || !fits) return nullptr;
  return std::make_unique<OnTiles>(weights);
}

}  // namespace native
#else
std::unique_ptr<native::Method> native::tile_method(const Weights&) { return nullptr; }
#endif
