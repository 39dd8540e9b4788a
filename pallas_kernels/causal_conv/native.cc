// The causal convolution. A task takes a block of channels through every sequence, so it turns their taps just once.
#include "runtime/native/runs.h"

namespace native {
namespace {

constexpr int64_t BLOCK = 256;  // channels

// A sequence's last inputs, as a ring of rows.
struct Window {
  float* rows;  // [taps, BLOCK]
  int64_t taps, oldest = 0;

  float* operator[](int64_t tap) const { return rows + (oldest + tap < taps ? oldest + tap : oldest + tap - taps) * BLOCK; }

  // Drops the oldest row, and gives the newest to be filled.
  float* slide() {
    oldest = oldest + 1 < taps ? oldest + 1 : 0;
    return (*this)[taps - 1];
  }
};

template <class T> void convolve(const Window& window, const float* weights, int64_t size, T* out) {
  for (int64_t i = 0; i < size; i += LANES) {
    Floats total{};
    for (int64_t tap = 0; tap < window.taps; ++tap) total = fma(load(window[tap] + i), load(weights + tap * BLOCK + i), total);
    store(out + i, total * sigmoid(total), size - i);
  }
}

}  // namespace

KERNEL(causal_conv) {
  const Array weight = call.input(Runs::INPUTS + 2), out = call.output(0), state = call.output(1);
  const int64_t channels = weight.dims[0], taps = weight.dims[1], past = taps - 1;
  const PartialSums x(call.input(Runs::INPUTS + 1), call.integer("terms"), call.integer("start"), channels);
  const Runs runs(call, x.rows, state.dims[0]);
  weight.expect(out.type, {channels, taps});
  out.expect(out.type, {x.rows, channels});
  state.expect(Type::f32, {state.dims[0], past, channels});
  const Array held = runs.most_drafts ? call.output(2) : Array{};
  if (held) held.expect(Type::f32, {held.dims[0], runs.most_drafts, channels});
  runs.clear_padding(out);

  parallel_for(ceil_div(channels, BLOCK), [&](int64_t task) {
    const int64_t first = task * BLOCK, size = min(BLOCK, channels - first);
    static thread_local Scratch scratch;
    float* weights = scratch.get<float>(2 * taps * BLOCK);  // [taps, BLOCK]
    Window window{weights + taps * BLOCK, taps};
    std::memset(weights, 0, 2 * taps * BLOCK * sizeof(float));
    with_float(out.type, [&](auto t) { convert(weight.as<decltype(t)>() + first * taps, window.rows, size * taps); });
    for (int64_t tap = 0; tap < taps; ++tap)
      for (int64_t i = 0; i < size; ++i) weights[tap * BLOCK + i] = window.rows[i * taps + tap];

    for (int64_t sequence = 0; sequence < runs.size; ++sequence) {
      const Run run = runs[sequence];
      if (run.start == run.end) continue;
      auto saved = [&](int64_t row) { return state.as<float>() + (run.slot * past + row) * channels + first; };
      auto draft = [&](int64_t row) { return held.as<float>() + (run.slot * runs.most_drafts + row) * channels + first; };
      if (!run.resumed) std::memset(window.rows, 0, taps * BLOCK * sizeof(float));
      for (int64_t row = 0; run.resumed && row < past; ++row) convert(saved(row), window.slide(), size);
      for (int64_t row = 0; row < run.accepted; ++row) convert(draft(row), window.slide(), size);
      for (int64_t token = run.start; token < run.end; ++token) {
        x.read(token, first, size, window.slide());
        with_float(out.type, [&](auto t) { convolve(window, weights, size, out.as<decltype(t)>() + token * channels + first); });
        if (token >= run.settled) convert(window[past], draft(token - run.settled), size);
        for (int64_t row = 0; token == run.settled - 1 && row < past; ++row) convert(window[row + 1], saved(row), size);
      }
    }
  });
}

}  // namespace native
