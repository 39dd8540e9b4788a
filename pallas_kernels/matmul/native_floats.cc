// The method for plain weights, and what it shares with the one for codes. A step is two vectors of columns.
#include "matmul/native.h"

namespace native {
namespace {

constexpr int STEP = 2 * LANES;
constexpr int CHUNK = 16384;  // bytes of a tile's inputs that stay in the first cache, while a band's rows pass

// Each reader gives the two vectors of a row's step, and says how a token's step must be stored to meet them.
struct InOrder {
  using Vector = Floats;
  static constexpr int VECTORS = 2;
  static INLINE Floats add(Floats sums, Floats w, Floats x) { return fma_in_place(w, x, sums); }
  static INLINE void arrange(const float* x, Floats* to) { to[0] = load(x), to[1] = load(x + LANES); }
};

template <class T> struct Plain : InOrder {
  const T* values;
  INLINE void open(const Weights& weights, const Band& band, int64_t row) {
    values = reinterpret_cast<const T*>(band.values + row * weights.row_bytes);
  }
  INLINE void read(int64_t step, Floats* w) const {
    w[0] = load(values + step * STEP), w[1] = load(values + step * STEP + LANES);
  }
};

#if HAS_BF16_DOT
struct Pairs : Plain<bf16> {
  using Vector = Words;
  static constexpr int VECTORS = 1;
  static INLINE Floats add(Floats sums, Words w, Words x) { return dot_pairs(sums, w, x); }
  static INLINE void arrange(const float* x, Words* to) { convert(x, reinterpret_cast<bf16*>(to), STEP); }
  INLINE void read(int64_t step, Words* w) const { w[0] = load_words(values + step * STEP); }
};
#else
struct Pairs : Plain<bf16> {  // Even columns and then odd ones, as each takes one instruction to widen.
  static INLINE void arrange(const float* x, Floats* to) {
    const Floats a = load(x), b = load(x + LANES);
    to[0] = unzip<false>(a, b, EachLane{}), to[1] = unzip<true>(a, b, EachLane{});
  }
  INLINE void read(int64_t step, Floats* w) const {
    const Words pairs = load_words(values + step * STEP);
    w[0] = even(pairs), w[1] = odd(pairs);
  }
};
#endif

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

// Adds steps `begin` to `end` of each row, for COUNT tokens. `x` is [steps, COUNT, VECTORS].
// A lone tile is the first to read its rows, and prefetches them.
template <class Reader, int COUNT, bool IS_LONE>
__attribute__((noinline)) void add_chunk(const Weights& weights, const Band& band, const typename Reader::Vector* x,
                                         int64_t begin, int64_t end, Floats* lanes, Prefetch& prefetch) {
  constexpr int ROWS = COUNT == 1 ? 4 : COUNT == 2 ? 3 : 2, VECTORS = Reader::VECTORS;
  // A tile's rows lie far apart, since a CPU fetches several long streams faster than it does one.
  const int64_t apart = ceil_div(band.rows, ROWS), stride = band.stride();
  Prefetch ahead = prefetch;
  for (int64_t first = 0; first < apart; ++first) {
    Reader rows[ROWS];
    Floats sums[ROWS][COUNT];
    UNROLL for (int r = 0; r < ROWS; ++r) {
      rows[r].open(weights, band, min(first + r * apart, band.rows - 1));
      UNROLL for (int t = 0; t < COUNT; ++t) sums[r][t] = begin ? lanes[t * stride + first + r * apart] : Floats{};
    }
    for (int64_t step = begin; step < end; ++step) {
      if (!IS_LONE) ahead.turn();
      UNROLL for (int r = 0; r < ROWS * IS_LONE; ++r)
        __builtin_prefetch(reinterpret_cast<const char*>(rows[r].values + step * STEP) + LEAD);
      typename Reader::Vector w[ROWS][VECTORS];
      UNROLL for (int r = 0; r < ROWS; ++r) rows[r].read(step, w[r]);
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        UNROLL for (int t = 0; t < COUNT; ++t) {
          const auto inputs = in_register(x[(step * COUNT + t) * VECTORS + v]);
          UNROLL for (int r = 0; r < ROWS; ++r) sums[r][t] = Reader::add(sums[r][t], w[r][v], inputs);
        }
      }
    }
    UNROLL for (int r = 0; r < ROWS; ++r) {
      UNROLL for (int t = 0; t < COUNT; ++t) lanes[t * stride + first + r * apart] = sums[r][t];
    }
  }
  if (!IS_LONE) prefetch = ahead;
}

template <class Reader, int COUNT = TOKENS> auto chunk_adder(int64_t tokens) -> decltype(&add_chunk<Reader, 1, true>) {
  if constexpr (COUNT > 1)
    if (tokens < COUNT) return chunk_adder<Reader, COUNT - 1>(tokens);
  return add_chunk<Reader, COUNT, true>;
}

// Multiplies weights as they are read. Their rows must be whole steps.
template <class Reader> class Direct : public OnVectors {
  using Vector = typename Reader::Vector;
  static constexpr int VECTORS = Reader::VECTORS;

 public:
  explicit Direct(const Weights& weights) : OnVectors(weights, weights.inputs / STEP, 1) {}

  int64_t bytes(int64_t tokens) const override { return tokens * steps_ * VECTORS * sizeof(Vector); }

  void prepare(const float* x, int64_t token, int64_t tokens, uint8_t* prepared) const override {
    const int64_t first = token / TOKENS * TOKENS, count = min(TOKENS, tokens - first);
    Vector* to = reinterpret_cast<Vector*>(prepared + bytes(first)) + (token - first) * VECTORS;
    for (int64_t step = 0, steps = steps_; step < steps; ++step)
      Reader::arrange(x + step * STEP, to + step * count * VECTORS);
  }

 private:
  void add(const Band& band, const uint8_t* x, int64_t tokens, int64_t begin, int64_t end, Floats* lanes,
           Prefetch& prefetch) const override {
    auto adder = prefetch.step && tokens == TOKENS ? add_chunk<Reader, TOKENS, false> : chunk_adder<Reader>(tokens);
    adder(weights_, band, reinterpret_cast<const Vector*>(x), begin, end, lanes, prefetch);
  }
};

// For odd shapes, which only tiny models and some cuts between devices have: rows are first stored in float32.
class Widened : public Direct<Plain<float>> {
 public:
  explicit Widened(const Weights& weights) : Direct(padded(weights)), stored_(weights) {}

  void multiply(const Band& band, const uint8_t* prepared, int64_t tokens, float* sums) const override {
    static thread_local Scratch scratch;
    const int64_t inputs = stored_.inputs, width = round_up(inputs, STEP);
    float* rows = scratch.get<float>(band.rows * width);
    for (int64_t row = 0; row < band.rows; ++row) {
      widen(band, row, rows + row * width);
      std::memset(rows + row * width + inputs, 0, (width - inputs) * sizeof(float));
    }
    const Band wide{reinterpret_cast<uint8_t*>(rows), band.rows, nullptr, nullptr, band.next};
    Direct::multiply(wide, prepared, tokens, sums);
  }

 private:
  static Weights padded(const Weights& weights) {
    const int64_t width = round_up(weights.inputs, STEP);
    return {Code::plain, Type::f32, weights.rows, width, 4 * width, width, 1, false};
  }

  void widen(const Band& band, int64_t row, float* out) const {
    static constexpr float E2M1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    const uint8_t* values = band.values + row * stored_.row_bytes;
    const int64_t inputs = stored_.inputs, bytes = stored_.row_bytes;
    const Code code = stored_.code;
    if (code == Code::plain || code == Code::e4m3) {
      with_stored(code == Code::plain ? stored_.type : Type::fp8, [&](auto each) {
        convert(reinterpret_cast<const decltype(each)*>(values), out, inputs);
      });
    } else {
      for (int64_t at = 0; at < inputs; ++at) {
        const int bits = code == Code::int8 ? values[at] : at < bytes ? values[at] & 15 : values[at - bytes] >> 4;
        out[at] = code == Code::e2m1 ? E2M1[bits] : bits;
      }
    }
    if (code == Code::plain) return;
    const float middle = code == Code::int8 ? 128 : code == Code::int4 ? 8 : 0;
    for (int64_t first = 0, group = row * stored_.groups; first < inputs; first += stored_.block_columns, ++group) {
      const float scale = band.scales[group], zero = band.zeros ? band.zeros[group] : middle;
      for (int64_t at = first; at < min(first + stored_.block_columns, inputs); ++at)
        out[at] = (out[at] - zero) * scale;
    }
  }

  const Weights stored_;
};

}  // namespace

void OnVectors::multiply(const Band& band, const uint8_t* prepared, int64_t tokens, float* sums) const {
  static thread_local Scratch scratch;
  const int64_t stride = band.stride(), tiles = tokens / TOKENS, turns = ceil_div(band.rows, 2) * steps_ * turns_;
  Floats* lanes = scratch.get<Floats>(min(tokens, TOKENS) * stride);
  // The last tiles fetch the next band. Any before them fetch the next tile's inputs. A lone tile streams its own rows.
  const int64_t last = min(max(tiles, 1), 4);
  Prefetch next_band(band.next, tokens > TOKENS ? band.rows * weights_.row_bytes : 0, last * turns);
  for (int64_t first = 0, count; first < tokens; first += count) {
    count = tile_of(tokens - first);
    const int64_t size = bytes(count), chunk = tokens > TOKENS ? ceil_div(steps_, ceil_div(size, CHUNK)) : steps_;
    Prefetch next_tile(prepared + size, size, turns);
    Prefetch& prefetch = first / TOKENS + last < tiles ? next_tile : next_band;
    for (int64_t step = 0; step < steps_; step += chunk)
      add(band, prepared, count, step, min(step + chunk, steps_), lanes, prefetch);
    prepared += size;
    const Floats unit = splat(unit_);
    for (int64_t token = 0, rows = band.rows; token < count; ++token, sums += stride) {
      Floats* own = lanes + token * stride;
      for (int64_t row = rows; row % LANES; ++row) own[row] = Floats{};
      for (int64_t row = 0; row < rows; row += LANES) store(sums + row, fold(own + row) * unit);
    }
  }
}

std::unique_ptr<Method> float_method(const Weights& weights) {
  if (weights.code != Code::plain || weights.inputs % STEP) return std::make_unique<Widened>(weights);
  if (weights.type == Type::bf16) return std::make_unique<Direct<Pairs>>(weights);
  if (weights.type == Type::f16) return std::make_unique<Direct<Plain<f16>>>(weights);
  return std::make_unique<Direct<Plain<float>>>(weights);
}

}  // namespace native
