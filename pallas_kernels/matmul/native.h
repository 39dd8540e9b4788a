// What the methods of multiplying share. Weights are read where they lie, as `matrix.py` describes them.
//
// A method is chosen by the weight and the activations' type alone, and sums each result in one fixed order. So a
// token's result does not depend on its neighbours, on their number, or on how the work is cut between threads.
#pragma once

#include <memory>
#include <vector>

#include "runtime/native/kernel.h"

#define INLINED __attribute__((always_inline))  // of a lambda

namespace native {

constexpr int BAND = 96;   // The most rows that a task takes. All but a run's last band are a multiple of 16.
constexpr int SLACK = 32;  // Floats that may be read after the end of a token's inputs, or of a band's scales.
constexpr int TOKENS = REGISTERS / 4;  // of a whole tile
constexpr int CHUNK = 16384;           // bytes of a tile's inputs that stay in the first cache, while a band's rows pass

enum class Code { plain, e4m3, int8, int4, e2m1 };  // in the order of native.py

struct Weights {
  Code code;
  Type type;  // of the activations, and of plain values
  int64_t rows, inputs, row_bytes;
  int64_t block_columns, groups;  // how many columns share a scale, and how many scales a row has
  bool has_zeros;

  bool has_nibbles() const { return code == Code::int4 || code == Code::e2m1; }
  bool has_groups_of(int64_t columns) const { return groups == 1 || block_columns % columns == 0; }
};

// Neighbouring rows of one matrix.
struct Band {
  const uint8_t* values;
  int64_t rows;
  const float *scales, *zeros;  // [rows, groups]. Zero points are null unless they are stored.
  const uint8_t* next;          // the values that this thread will probably want next
};

class Method {
 public:
  virtual ~Method() = default;
  // The room that so many tokens take in the method's own form.
  virtual int64_t bytes(int64_t tokens) const = 0;
  // Puts one of them there. `x` has zeros in its slack.
  virtual void prepare(const float* x, int64_t token, int64_t tokens, uint8_t* prepared) const = 0;
  // Fills `sums`, which is [tokens, BAND].
  virtual void multiply(const Band& band, const uint8_t* prepared, int64_t tokens, float* sums) const = 0;
};

// The first two are null for a weight that they do not take.
std::unique_ptr<Method> tile_method(const Weights& weights);
std::unique_ptr<Method> code_method(const Weights& weights);
std::unique_ptr<Method> float_method(const Weights& weights);

// A compiler would otherwise load it again for each row, and loads are as scarce as multiplications.
template <class Vector> INLINE Vector in_register(Vector x) {
#ifdef X86
  asm("" : "+v"(x));
#endif
  return x;
}

// And it would move sums from register to register, until there are too few.
INLINE Floats fma_in_place(Floats a, Floats b, Floats sums) {
#ifdef X86
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  return fma(a, b, sums);
#endif
}

// Lane i of the result is the sum of the lanes of vector i.
template <int RUN = LANES / 2> INLINE Floats fold(const Floats* vectors) {
  Floats halved[RUN];
  UNROLL for (int i = 0; i < RUN; ++i) {
    const Floats a = vectors[i], b = vectors[i + RUN];
    halved[i] = interleave<RUN, false>(a, b, EachLane{}) + interleave<RUN, true>(a, b, EachLane{});
  }
  if constexpr (RUN > 1) return fold<RUN / 2>(halved);
  return halved[0];
}

// From each result's vector of sums, [tokens, BAND], to the results times `unit`.
INLINE void fold(Floats* lanes, int64_t tokens, int64_t rows, float unit, float* sums) {
  for (int64_t token = 0; token < tokens; ++token, lanes += BAND, sums += BAND) {
    for (int64_t row = rows; row % LANES; ++row) lanes[row] = Floats{};
    for (int64_t row = 0; row < rows; row += LANES) store(sums + row, fold(lanes + row) * unit);
  }
}

// Brings memory into the second cache bit by bit, while arithmetic goes on. It may run past an array's end.
struct Prefetch {
  Prefetch(const void* from, int64_t bytes, int64_t turns)
      : at(reinterpret_cast<uintptr_t>(from)), step(min(ceil_div(bytes, turns), 64)) {}
  INLINE void turn() {
    __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    at += step;
  }
  uintptr_t at, step;
};

}  // namespace native
