#include "runtime/native/kernel.h"

#include <cstdio>
#include <cstdlib>
#include <new>

namespace native {
namespace {

struct Refusal { const char* why; };

Array array_at(const ffi::Buffers& buffers, int64_t index) {
  require(index < buffers.size, "an array is missing");
  const ffi::Buffer& buffer = *buffers.buffers[index];
  require(buffer.rank <= 8, "an array has too many axes");
  Array array{buffer.type, buffer.data, buffer.rank};
  for (int64_t axis = 0; axis < buffer.rank; ++axis) array.dims[axis] = buffer.dims[axis];
  return array;
}

void* error(const ffi::Frame& frame, int code, const char* kernel, const char* why) {
  char message[256];
  std::snprintf(message, sizeof message, "%s: %s", kernel, why);
  ffi::NewError arguments{sizeof arguments, nullptr, message, code};
  return frame.api->error(&arguments);
}

}  // namespace

void refuse(const char* why) { throw Refusal{why}; }

void* handle(ffi::Frame* frame, const char* name, void (*kernel)(const Call&)) {
  if (frame->extensions && frame->extensions->type == ffi::METADATA) {
    ffi::Metadata& metadata = *reinterpret_cast<ffi::MetadataQuery*>(frame->extensions)->metadata;
    metadata.version = {sizeof(ffi::Version), nullptr, 0, 1};
    metadata.traits = 0;
    return nullptr;
  }
  try {
    kernel(Call(*frame));
    return nullptr;
  } catch (const Refusal& refusal) {
    return error(*frame, ffi::INVALID_ARGUMENT, name, refusal.why);
  } catch (const std::bad_alloc&) {
    return error(*frame, ffi::RESOURCE_EXHAUSTED, name, "out of memory");
  }
}

int64_t Array::size() const {
  int64_t product = bool(*this);
  for (int64_t axis = 0; axis < rank; ++axis) product *= dims[axis];
  return product;
}

const Array& Array::expect(Type wanted, std::initializer_list<int64_t> shape) const {
  require(*this && type == wanted, "an array is missing, or has the wrong type");
  require(rank == int64_t(shape.size()) && !std::memcmp(dims, shape.begin(), rank * sizeof *dims),
          "the arrays' shapes do not fit each other");
  return *this;
}

Call::Call(const ffi::Frame& frame) : frame_(frame), absent_(integer("absent")) {}

Array Call::input(int index) const {
  if (absent_ >> index & 1) return {};
  return array_at(frame_.inputs, index - __builtin_popcountll(absent_ & ((uint64_t{1} << index) - 1)));
}

Array Call::output(int index) const { return array_at(frame_.outputs, index); }
int64_t Call::integer(const char* name) const { return read<int64_t>(attribute(name, Type::i64)); }
float Call::real(const char* name) const { return read<float>(attribute(name, Type::f32)); }

const void* Call::attribute(const char* name, Type type) const {
  const ffi::Attributes& all = frame_.attributes;
  size_t size = std::strlen(name);
  for (int64_t i = 0; i < all.size; ++i) {
    if (all.names[i]->size != size || std::memcmp(all.names[i]->text, name, size)) continue;
    require(all.kinds[i] == ffi::SCALAR && all.values[i]->type == type, "an attribute has the wrong type");
    return all.values[i]->value;
  }
  refuse("an attribute is missing");
}

PartialSums::PartialSums(const Array& array, int64_t count, int64_t start, int64_t width)
    : array(array), count(count), start(start), width(width), rows(array.dims[0] / max(count, 1)) {
  if (!array) return;
  with_float(array.type, [](auto) {});
  bool fits = count > 0 && rows * count == array.dims[0] && start >= 0 && width >= 0 && start + width <= array.dims[1];
  require(array.rank == 2 && fits, "partial sums do not fit their array");
}

void PartialSums::read(int64_t row, int64_t column, int64_t size, float* out) const {
  with_float(array.type, [&](auto element) {
    const auto* from = array.as<decltype(element)>() + row * array.dims[1] + start + column;
    convert(from, out, size);
    for (int64_t term = 1; term < count; ++term) {
      from += rows * array.dims[1];
      for (int64_t i = 0; i < size; i += LANES) store(out + i, load(out + i, size - i) + load(from + i, size - i), size - i);
    }
  });
}

Scratch::~Scratch() { std::free(data_); }

void Scratch::resize(size_t bytes) {
  if (bytes == bytes_) return;
  std::free(data_);
  data_ = nullptr, bytes_ = 0;
  if (posix_memalign(&data_, 64, bytes)) throw std::bad_alloc();
  bytes_ = bytes;
}

}  // namespace native
