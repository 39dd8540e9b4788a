// The part of XLA's foreign function interface that a handler reads. It is a stable ABI whose structs only grow at
// their ends, so one build serves every JAX, and needs none. A test holds these to jaxlib's xla/ffi/api/c_api.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace native {

enum class Type : int { boolean = 1, i8, i16, i32, i64, u8, u16, u32, u64, f16, f32, bf16 = 16, fp8 = 20 };

namespace ffi {

constexpr int METADATA = 1, INVALID_ARGUMENT = 3, RESOURCE_EXHAUSTED = 8, SCALAR = 3;

struct Extension { size_t struct_size; int type; Extension* next; };
struct Version { size_t struct_size; Extension* extensions; int major_version, minor_version; };
struct Metadata { size_t struct_size; Version version; uint32_t traits; };
struct MetadataQuery { Extension base; Metadata* metadata; };
struct NewError { size_t struct_size; Extension* extensions; const char* message; int code; };
struct Api { size_t struct_size; Extension* extensions; Version version; void* internal; void* (*error)(NewError*); };
struct Buffer { size_t struct_size; Extension* extensions; Type type; void* data; int64_t rank; int64_t* dims; };
struct Buffers { size_t struct_size; Extension* extensions; int64_t size; int* kinds; Buffer** buffers; };
struct Name { const char* text; size_t size; };
struct Scalar { Type type; void* value; };
struct Attributes { size_t struct_size; Extension* extensions; int64_t size; int* kinds; Name** names; Scalar** values; };

struct Frame {
  size_t struct_size;
  Extension* extensions;
  const Api* api;
  void* context;
  int stage;
  Buffers inputs, outputs;
  Attributes attributes;
};

}  // namespace ffi
}  // namespace native
