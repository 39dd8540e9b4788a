#include "runtime/native/kernel.h"
#include "runtime/native/rows.h"

namespace native {
namespace {

void rotate(float* head, const float* cos, const float* sin, int64_t half) {
  for (int64_t i = 0; i < half; i += LANES) {
    const int64_t left = half - i;
    Floats first = load(head + i, left), second = load(head + half + i, left);
    Floats c = load(cos + i, left), s = load(sin + i, left);
    store(head + i, first * c - second * s, left);
    store(head + half + i, second * c + first * s, left);
  }
}

// As `pool.encode`.
template <class T> void encode(const float* head, float scale, float limit, int64_t size, T* out) {
  for (int64_t i = 0; i < size; i += LANES)
    store(out + i, min(splat(limit), max(splat(-limit), load(head + i, size - i) / scale)), size - i);
}

}  // namespace

KERNEL(rotate_and_write) {
  const Array cos = call.input(2), sin = call.input(3), slots = call.input(4), q_weight = call.input(5),
              k_weight = call.input(6), k_scales = call.input(7), v_scales = call.input(8);
  const Array queries = call.output(0), pool = call.output(1);
  const int64_t tokens = queries.dims[0], heads = queries.dims[1], size = queries.dims[2], half = cos.dims[2];
  const int64_t pages = pool.dims[0], kv_heads = pool.dims[2], page_size = pool.dims[3], scales = k_scales.size();
  const int64_t stride = size * (call.integer("gated") ? 2 : 1), projections = call.integer("projections");
  const bool norms_values = call.integer("norms_values");
  const float eps = call.real("eps"), offset = call.real("offset"), value_eps = call.real("value_eps");
  const float limit = call.real("limit");
  const int64_t keys_start = heads * stride, width = keys_start + projections * kv_heads * size;
  const PartialSums projected(call.input(1), call.integer("terms"), call.integer("start"), width);

  require(pool.data == call.input(0).data, "the pool must be updated in place");
  require(projected.array && projected.rows == tokens && projections >= 0, "the projection does not fit the queries");
  require(queries.rank == 3 && 2 * half <= size, "more channels are rotated than a head has");
  pool.expect(pool.type, {pages, 2, kv_heads, page_size, size});
  slots.expect(Type::i32, {tokens});
  for (const Array& angles : {cos, sin}) angles.expect(Type::f32, {tokens, 1, half});
  for (const Array& weight : {q_weight, k_weight})
    if (weight) weight.expect(Type::f32, {size});
  if (scales)
    for (const Array& each : {k_scales, v_scales}) each.expect(Type::f32, {scales == 1 ? 1 : kv_heads});

  for_rows(tokens, width, [&](int64_t token) {
    static thread_local Scratch scratch;
    float* head = scratch.get<float>(size);
    auto read_turned = [&](int64_t column, const Array& weight) {
      projected.read(token, column, size, head);
      if (weight) rms_norm(head, weight.as<float>(), offset, eps, size, head);
      rotate(head, cos.as<float>() + token * half, sin.as<float>() + token * half, half);
    };
    for (int64_t h = 0; h < heads; ++h) {
      read_turned(h * stride, q_weight);
      with_float(queries.type, [&](auto t) { convert(head, queries.as<decltype(t)>() + (token * heads + h) * size, size); });
    }

    const int64_t slot = slots.as<int32_t>()[token];
    if (slot < 0 || !projections) return;
    require(slot < pages * page_size, "a slot lies outside the pool");
    auto write = [&](int64_t plane, int64_t h, const Array& divisors) {
      const int64_t row = ((slot / page_size * 2 + plane) * kv_heads + h) * page_size + slot % page_size;
      const float scale = scales ? divisors.as<float>()[h % scales] : 1;
      with_stored(pool.type, [&](auto t) { encode(head, scale, limit, size, pool.as<decltype(t)>() + row * size); });
    };
    for (int64_t h = 0; h < kv_heads; ++h) {
      read_turned(keys_start + h * size, k_weight);
      write(0, h, k_scales);
      projected.read(token, width - (kv_heads - h) * size, size, head);
      if (norms_values) rms_norm(head, nullptr, 0, value_eps, size, head);
      write(1, h, v_scales);
    }
  });
}

}  // namespace native
