#include "runtime/native/kernel.h"

namespace native {

KERNEL(route) {
  const PartialSums logits(call.input(0), call.integer("terms"), call.integer("start"), call.integer("width"));
  const int64_t tokens = logits.rows, count = logits.width, padded = round_up(count, LANES);
  const int64_t top_k = call.output(0).dims[1];
  int32_t* all_experts = call.output(0).expect(Type::i32, {tokens, top_k}).as<int32_t>();
  float* all_weights = call.output(1).expect(Type::f32, {tokens, top_k}).as<float>();
  const bool renormalize = call.integer("renormalize");
  require(top_k > 0 && top_k <= count, "there are too few experts to choose from");

  for_rows(tokens, 4 * count, [&](int64_t token) {
    static thread_local Scratch scratch;
    float *odds = scratch.get<float>(padded), *weights = all_weights + token * top_k;
    int32_t* experts = all_experts + token * top_k;
    store(odds + padded - LANES, splat(-INFINITE));
    logits.read(token, 0, count, odds);
    Floats tops = load(odds), sums{};
    for (int64_t at = 0; at < padded; at += LANES) tops = max(tops, load(odds + at));
    const float top = largest(tops);
    for (int64_t at = 0; at < padded; at += LANES) {
      const Floats each = exp(load(odds + at) - top);
      store(odds + at, each), sums += each;
    }

    // An insertion sort of the best so far. A NaN displaces nothing, so the choices are all different even then.
    for (int64_t expert = 0; expert < count; ++expert) {
      int64_t place = min(expert, top_k);
      for (; place && odds[expert] > weights[place - 1]; --place)
        if (place < top_k) weights[place] = weights[place - 1], experts[place] = experts[place - 1];
      if (place < top_k) weights[place] = odds[expert], experts[place] = expert;
    }
    float total = sum(sums), chosen = 0;
    for (int64_t place = 0; place < top_k; ++place) chosen += weights[place] /= total;
    for (int64_t place = 0; renormalize && place < top_k; ++place) weights[place] /= chosen;
  });
}

}  // namespace native
