// What a kernel is written with: its arguments, their checks, threads and scratch memory.
#pragma once

#include <initializer_list>

#include "runtime/native/ffi.h"
#include "runtime/native/simd.h"
#include "runtime/native/threads.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// Defines the handler that `native.call("name", ...)` reaches. Its body gets `call`.
#define KERNEL(name)                                                                         \
  static void run_##name(const Call& call);                                                  \
  EXPORT void* kernel_##name(ffi::Frame* frame) { return handle(frame, #name, run_##name); } \
  static void run_##name(const Call& call)

namespace native {

[[noreturn]] void refuse(const char* why);  // The call then fails with an XLA error.
INLINE void require(bool holds, const char* otherwise) {
  if (!holds) refuse(otherwise);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

// Dense, by rows. One that was passed as None is false.
struct Array {
  Type type{};
  void* data = nullptr;
  int64_t rank = 0;
  int64_t dims[8] = {};

  explicit operator bool() const { return type != Type{}; }
  template <class T> T* as() const { return static_cast<T*>(data); }
  int64_t size() const;
  const Array& expect(Type wanted, std::initializer_list<int64_t> shape) const;
};

class Call {
 public:
  explicit Call(const ffi::Frame& frame);
  Array input(int index) const;
  Array output(int index) const;
  int64_t integer(const char* name) const;
  float real(const char* name) const;

 private:
  const void* attribute(const char* name, Type type) const;
  const ffi::Frame& frame_;
  uint64_t absent_;  // a bit for each input
};

void* handle(ffi::Frame* frame, const char* name, void (*kernel)(const Call&));

// Calls `body` with a value of the array's element type.
template <class Body> INLINE void with_float(Type type, Body body) {
  if (type == Type::f32) return body(float{});
  if (type == Type::bf16) return body(bf16{});
  if (type == Type::f16) return body(f16{});
  refuse("an array is not of float32, bfloat16 or float16");
}

// The same for what may be FP8, or be held as unsigned integers: see pool.py.
template <class Body> INLINE void with_stored(Type type, Body body) {
  if (type == Type::u8 || type == Type::fp8) return body(fp8{});
  with_float(type == Type::u16 ? Type::bf16 : type, body);
}

// A `PartialSums`: `width` columns from `start` on, of the sum of `count` matrices that lie one after another.
struct PartialSums {
  PartialSums(const Array& array, int64_t count, int64_t start, int64_t width);
  void read(int64_t row, int64_t column, int64_t size, float* out) const;

  Array array;
  int64_t count, start, width, rows;
};

// Memory that is kept between calls, aligned to a cache line. Declare it `static thread_local`, and note that a task
// which names it gets its own thread's. It keeps nothing when it grows.
class Scratch {
 public:
  ~Scratch();
  template <class T> T* get(int64_t count) {
    if (count * sizeof(T) > bytes_ || EXACT) resize(count * sizeof(T));
    return static_cast<T*>(data_);
  }

 private:
#ifdef SANITIZED
  static constexpr bool EXACT = true;  // Room left from an earlier call would hide an overrun.
#else
  static constexpr bool EXACT = false;
#endif
  void resize(size_t bytes);
  void* data_ = nullptr;
  size_t bytes_ = 0;
};

// Runs `body(row)` for rows of `width` numbers, on several threads if there are enough to pay for that.
template <class Body> void for_rows(int64_t rows, int64_t width, Body body) {
  int64_t each = max(8192 / max(width, 1), 1);
  parallel_for(ceil_div(rows, each), [&](int64_t task) {
    for (int64_t row = task * each; row < min(rows, (task + 1) * each); ++row) body(row);
  });
}

}  // namespace native
