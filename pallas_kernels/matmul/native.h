// What the methods of multiplying share. Weights are read where they lie, as `matrix.py` describes them.
//
// A method is chosen by the weight and the activations' type alone, and sums each result in one fixed order. So a
// token's result does not depend on its neighbours, on their number, or on how the work is cut between threads.
#pragma once

#include <memory>
#include <vector>

#include "runtime/native/kernel.h"

#define INLINED __attribute__((always_inline))  // of a lambda

#ifdef SANITIZED  // Unrolled tiles would take this build minutes.
#undef UNROLL
#define UNROLL
#endif

namespace native {

constexpr int TOKENS = REGISTERS / 4;  // of a whole tile
constexpr int LEAD = 1024;             // bytes by which prefetching leads a row that is read only once
constexpr int SLACK = 32;              // floats that may be read after a token's inputs, or after a band's scales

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

// Neighbouring rows of one matrix: a multiple of 16, unless they are the last of a half or of an order.
struct Band {
  const uint8_t* values;
  int64_t rows;
  const float *scales, *zeros;  // [rows, groups]. Zero points are null unless they are stored.
  const uint8_t* next;          // the values that this thread will probably want next

  int64_t stride() const { return stride_for(rows); }
  static int64_t stride_for(int64_t rows) { return round_up(rows + 3, 16); }  // A ragged tile may pass the last row.
};

class Method {
 public:
  virtual ~Method() = default;
  // The room that so many tokens take in the method's own form.
  virtual int64_t bytes(int64_t tokens) const = 0;
  // Puts one of them there. `x` has zeros in its slack.
  virtual void prepare(const float* x, int64_t token, int64_t tokens, uint8_t* prepared) const = 0;
  // Fills `sums`, which is [tokens, band.stride()].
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

// Brings memory into the second cache bit by bit, while arithmetic goes on. It may run past an array's end.
struct Prefetch {
  Prefetch(const void* from, int64_t bytes, int64_t turns)
      : at(reinterpret_cast<uintptr_t>(from)), step(min(uint32_t(bytes + turns - 1) / uint32_t(turns), 64)) {}
  INLINE void turn() {
    __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    at += step;
  }
  uintptr_t at, step;
};

// A method that keeps a vector of sums for each result, whose lanes are added at the end. A tile is a few rows by a few
// tokens of those, in registers. It takes the columns in order, a step at a time.
class OnVectors : public Method {
 public:
  void multiply(const Band& band, const uint8_t* prepared, int64_t tokens, float* sums) const override;

 protected:
  // In a step, a whole tile calls `Prefetch::turn` so many times.
  OnVectors(const Weights& weights, int64_t steps, int64_t turns) : weights_(weights), steps_(steps), turns_(turns) {}

  // How many of the remaining tokens the next tile takes.
  virtual int64_t tile_of(int64_t tokens) const { return min(tokens, TOKENS); }
  // Adds steps `begin` to `end` of each row to `lanes`, which is [tokens, band.stride()]. Step 0 overwrites it.
  virtual void add(const Band& band, const uint8_t* x, int64_t tokens, int64_t begin, int64_t end, Floats* lanes,
                   Prefetch& prefetch) const = 0;

  const Weights weights_;
  const int64_t steps_, turns_;
  float unit_ = 1;  // what the sums are multiplied by
};

}  // namespace native
