#include "runtime/native/kernel.h"
#include "runtime/native/rows.h"

namespace native {

KERNEL(add_norm) {
  const Array x = call.input(0), weight = call.input(2), update_weight = call.input(3), normed = call.output(0);
  const int64_t tokens = x.dims[0], width = x.dims[1];
  const PartialSums update(call.input(1), call.integer("terms"), call.integer("start"), width);
  const float eps = call.real("eps"), offset = call.real("offset");
  x.expect(Type::f32, {tokens, width});
  weight.expect(Type::f32, {width});
  normed.expect(normed.type, {tokens, width});
  if (update_weight) update_weight.expect(Type::f32, {width});
  const float scalar = call.input(4) ? *call.input(4).expect(Type::f32, {1}).as<float>() : 1.0f;
  require(!update.array || update.rows == tokens, "the update does not fit the stream");
  float* sums = update.array ? call.output(1).expect(Type::f32, {tokens, width}).as<float>() : nullptr;

  for_rows(tokens, width, [&](int64_t token) {
    const float* row = x.as<float>() + token * width;
    if (sums) {
      float* total = sums + token * width;
      update.read(token, 0, width, total);
      if (update_weight) rms_norm(total, update_weight.as<float>(), offset, eps, width, total);
      for (int64_t i = 0; i < width; i += LANES)
        store(total + i, (load(row + i, width - i) + load(total + i, width - i)) * scalar, width - i);
      row = total;
    }
    with_float(normed.type, [&](auto element) {
      rms_norm(row, weight.as<float>(), offset, eps, width, normed.as<decltype(element)>() + token * width);
    });
  });
}

}  // namespace native
