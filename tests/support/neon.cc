// `neon LIBRARY KERNEL` plays XLA for one call: see neon.py for what it reads. It writes the results' bytes.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <initializer_list>

#include "runtime/native/ffi.h"

using namespace native;

template <class T> T* next(size_t count) {
  T* values = new T[count];
  if (std::fread(values, sizeof(T), count, stdin) != count) std::abort();
  return values;
}

int64_t number() { return *next<int64_t>(1); }

int main(int, char** words) {
  void* library = dlopen(words[1], RTLD_NOW);
  if (!library) return std::fputs(dlerror(), stderr), 1;
  reinterpret_cast<void (*)(int)>(dlsym(library, "start_threads"))(2);
  ffi::Api api{};
  api.error = [](ffi::NewError* error) -> void* { std::fputs(error->message, stderr), std::exit(1); };
  ffi::Frame frame{};
  frame.api = &api;
  int64_t bytes[64];
  for (ffi::Buffers* all : {&frame.inputs, &frame.outputs}) {
    all->buffers = new ffi::Buffer*[all->size = number()];
    for (int64_t i = 0; i < all->size; ++i) {
      ffi::Buffer& buffer = *(all->buffers[i] = new ffi::Buffer{});
      buffer.type = Type(number());
      buffer.dims = next<int64_t>(buffer.rank = number());
      bytes[i] = number();
      const int64_t alias = number();
      buffer.data = alias < 0 ? next<char>(bytes[i]) : frame.inputs.buffers[alias]->data;
    }
  }
  ffi::Attributes& all = frame.attributes;
  all = {0, nullptr, number(), new int[64], new ffi::Name*[64], new ffi::Scalar*[64]};
  for (int64_t i = 0; i < all.size; ++i) {
    const size_t size = number();
    all.kinds[i] = ffi::SCALAR, all.names[i] = new ffi::Name{next<char>(size), size};
    all.values[i] = new ffi::Scalar{Type(number()), next<char>(8)};
  }
  reinterpret_cast<void* (*)(ffi::Frame*)>(dlsym(library, words[2]))(&frame);
  for (int64_t i = 0; i < frame.outputs.size; ++i) std::fwrite(frame.outputs.buffers[i]->data, 1, bytes[i], stdout);
}
