// The method for any weight. Each result has a vector of sums, which takes the columns in order, a step of two vectors
// at a time; its lanes are added at the end. A tile is a few rows by a few tokens of those, in registers.
#include "matmul/native.h"

namespace native {
namespace {

constexpr int STEP = 2 * LANES;
constexpr int UNIT = min(STEP, 16);      // The columns of a vector lie in one unit, which has one scale.
constexpr int TOKENS = REGISTERS / 4;    // of a whole tile
constexpr int CHUNK = 16384 / TOKENS;    // bytes of each token's inputs that stay in the first cache, while rows pass

// Where a unit of packed weights is found.
struct Unit {
  int32_t group, byte, shift;
};

// Each reader gives the two vectors of a row's step, and says how a token's step must be stored to meet them.
struct InOrder {
  using Vector = Floats;
  static constexpr int VECTORS = 2;
  static INLINE Floats add(Floats sums, Floats w, Floats x) { return fma(w, x, sums); }
  static INLINE void arrange(const float* x, Floats* to) { to[0] = load(x), to[1] = load(x + LANES); }
};

template <class T> struct Plain : InOrder {
  const T* values;
  INLINE void open(const Weights& weights, const Band& band, int64_t row) {
    values = reinterpret_cast<const T*>(band.values + row * weights.row_bytes);
  }
  INLINE void read(int64_t step, const Unit*, Floats* w) const {
    w[0] = load(values + step * STEP), w[1] = load(values + step * STEP + LANES);
  }
};

#if HAS_BF16_DOT
struct Pairs : Plain<bf16> {
  using Vector = Words;
  static constexpr int VECTORS = 1;
  static INLINE Floats add(Floats sums, Words w, Words x) { return dot_pairs(sums, w, x); }
  static INLINE void arrange(const float* x, Words* to) { convert(x, reinterpret_cast<bf16*>(to), STEP); }
  INLINE void read(int64_t step, const Unit*, Words* w) const { w[0] = load_words(values + step * STEP); }
};
#else
struct Pairs : Plain<bf16> {  // Even columns and then odd ones, as each takes one instruction to widen.
  static INLINE void arrange(const float* x, Floats* to) {
    bf16 rounded[STEP];
    convert(x, rounded, STEP);
    to[0] = even(load_words(rounded)), to[1] = odd(load_words(rounded));
  }
  INLINE void read(int64_t step, const Unit*, Floats* w) const {
    const Words pairs = load_words(values + step * STEP);
    w[0] = even(pairs), w[1] = odd(pairs);
  }
};
#endif

// Moved to their places in a float16, the bits of a small float are its value times a power of two. No code is NaN.
template <Code CODE> INLINE Floats decode(const uint8_t* codes, int shift, Floats scale, Floats zero) {
  typedef int16_t Signed __attribute__((vector_size(sizeof(Halves))));
  if constexpr (CODE == Code::e4m3) {
    return from_f16(Halves(Signed(widen_bytes(codes) << 8) >> 1) & 0xBFFF) * (scale * 0x1p8f);
  } else if constexpr (CODE == Code::e2m1) {
    return from_f16(Halves(Signed(widen_bytes(codes) << (12 - shift)) >> 3) & 0x8E00) * (scale * 0x1p14f);
  } else {
    const Ints code = CODE == Code::int4 ? load_bytes(codes) >> shift & 15 : load_bytes(codes);
    return (__builtin_convertvector(code, Floats) - zero) * scale;
  }
}

template <Code CODE> struct Packed : InOrder {
  const uint8_t* codes;
  const float *scales, *zeros;
  INLINE void open(const Weights& weights, const Band& band, int64_t row) {
    codes = band.values + row * weights.row_bytes;
    scales = band.scales + row * weights.groups, zeros = band.zeros + row * weights.groups;
  }
  INLINE void read(int64_t step, const Unit* units, Floats* w) const {
    UNROLL for (int part = 0; part < 2; ++part) {
      const Unit unit = units[step * (STEP / UNIT) + part * LANES / UNIT];
      const uint8_t* from = codes + unit.byte + part * LANES % UNIT;
      w[part] = decode<CODE>(from, unit.shift, splat(scales[unit.group]), splat(zeros[unit.group]));
    }
  }

  // Of any shape, and slowly.
  void widen(const Weights& weights, float* out) const {
    for (int64_t first = 0; first < weights.inputs; first += LANES) {
      const int64_t count = min(LANES, weights.inputs - first);
      uint8_t own[LANES] = {};
      Floats scale{}, zero{};
      std::memcpy(own, codes + first % weights.row_bytes, count);
      for (int64_t lane = 0; lane < count; ++lane) {
        const int64_t group = uint32_t(first + lane) / uint32_t(weights.block_columns);
        scale[lane] = scales[group], zero[lane] = zeros[group];
      }
      store(out + first, decode<CODE>(own, first / weights.row_bytes * 4, scale, zero), count);
    }
  }
};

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

// Adds steps `begin` to `end` of each row, for COUNT tokens. `x` is [steps, COUNT, VECTORS] and `lanes` [COUNT, BAND].
template <class Reader, int COUNT>
__attribute__((noinline)) void add_chunk(const Weights& weights, const Band& band, const Unit* units,
                                         const typename Reader::Vector* x, int64_t begin, int64_t end, Floats* lanes,
                                         Prefetch& prefetch) {
  constexpr int ROWS = COUNT == 1 ? 4 : 2, VECTORS = Reader::VECTORS;
  // A tile's rows lie far apart, since a CPU fetches several long streams faster than it does one.
  const int64_t apart = ceil_div(band.rows, ROWS);
  Prefetch ahead = prefetch;
  for (int64_t first = 0; first < apart; ++first) {
    Reader rows[ROWS];
    Floats sums[ROWS][COUNT];
    UNROLL for (int r = 0; r < ROWS; ++r) {
      rows[r].open(weights, band, min(first + r * apart, band.rows - 1));
      UNROLL for (int t = 0; t < COUNT; ++t) sums[r][t] = begin ? lanes[t * BAND + first + r * apart] : Floats{};
    }
    for (int64_t step = begin; step < end; ++step) {
      if constexpr (COUNT == TOKENS) ahead.turn();
      typename Reader::Vector w[ROWS][VECTORS];
      UNROLL for (int r = 0; r < ROWS; ++r) rows[r].read(step, units, w[r]);
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        UNROLL for (int t = 0; t < COUNT; ++t) {
          const auto inputs = in_register(x[(step * COUNT + t) * VECTORS + v]);
          UNROLL for (int r = 0; r < ROWS; ++r) sums[r][t] = Reader::add(sums[r][t], w[r][v], inputs);
        }
      }
    }
    UNROLL for (int r = 0; r < ROWS; ++r) {
      UNROLL for (int t = 0; t < COUNT; ++t) lanes[t * BAND + first + r * apart] = sums[r][t];
    }
  }
  prefetch = ahead;
}

template <class Reader, int COUNT = TOKENS> auto chunk_adder(int64_t tokens) -> decltype(&add_chunk<Reader, 1>) {
  if constexpr (COUNT > 1) return tokens < COUNT ? chunk_adder<Reader, COUNT - 1>(tokens) : add_chunk<Reader, COUNT>;
  return add_chunk<Reader, 1>;
}

// Multiplies weights as they are read. Their rows must be whole steps.
template <class Reader> class Direct : public Method {
  using Vector = typename Reader::Vector;
  static constexpr int VECTORS = Reader::VECTORS;

 public:
  explicit Direct(const Weights& weights) : weights_(weights), steps_(weights.inputs / STEP) {
    if (weights.code == Code::plain) return;
    units_.reserve(weights.inputs / UNIT);
    for (int32_t column = 0, group = 0; column < weights.inputs; column += UNIT) {
      group += column >= (group + 1) * weights.block_columns;
      const int32_t half = column >= weights.row_bytes;
      units_.push_back({group, column - half * int32_t(weights.row_bytes), 4 * half});
    }
  }

  int64_t bytes(int64_t tokens) const override { return tokens * steps_ * VECTORS * sizeof(Vector); }

  void prepare(const float* x, int64_t token, int64_t tokens, uint8_t* prepared) const override {
    const int64_t first = token / TOKENS * TOKENS, count = min(TOKENS, tokens - first);
    Vector* to = reinterpret_cast<Vector*>(prepared + bytes(first)) + (token - first) * VECTORS;
    for (int64_t step = 0; step < steps_; ++step) Reader::arrange(x + step * STEP, to + step * count * VECTORS);
  }

  void multiply(const Band& band, const uint8_t* prepared, int64_t tokens, float* sums) const override {
    Floats lanes[TOKENS * BAND];
    Prefetch prefetch(band.next, tokens > TOKENS ? band.rows * weights_.row_bytes : 0,
                      max(tokens / TOKENS, 1) * ceil_div(band.rows, 2) * steps_);
    for (int64_t first = 0; first < tokens; first += TOKENS) {
      const int64_t count = min(TOKENS, tokens - first);
      const int64_t chunk = tokens > TOKENS ? ceil_div(steps_, ceil_div(bytes(1), CHUNK)) : steps_;
      const Vector* x = reinterpret_cast<const Vector*>(prepared + bytes(first));
      for (int64_t step = 0; step < steps_; step += chunk)
        chunk_adder<Reader>(count)(weights_, band, units_.data(), x, step, min(step + chunk, steps_), lanes, prefetch);
      for (int64_t token = 0; token < count; ++token) {
        for (int64_t row = band.rows; row % LANES; ++row) lanes[token * BAND + row] = Floats{};
        for (int64_t row = 0; row < band.rows; row += LANES)
          store(sums + (first + token) * BAND + row, fold(lanes + token * BAND + row));
      }
    }
  }

  void widen(const Reader& row, float* out) const {
    for (int64_t step = 0; step < steps_; ++step) row.read(step, units_.data(), reinterpret_cast<Floats*>(out) + 2 * step);
  }

 private:
  const Weights weights_;
  const int64_t steps_;
  std::vector<Unit> units_;
};

// Stores rows in float32 first, padded to whole steps. That serves odd shapes, and unpacks once for many tokens.
// The values and their order are those of `Direct`, so the results are too.
template <class Reader> class Widened : public Method {
 public:
  explicit Widened(const Weights& weights)
      : weights_(weights), padded_(round_up(weights.inputs, STEP)), direct_(weights),
        wide_({Code::plain, Type::f32, weights.rows, padded_, 4 * padded_, padded_, 1}),
        is_regular_(padded_ == weights.inputs && weights.has_groups_of(UNIT)) {}

  int64_t bytes(int64_t tokens) const override { return wide_.bytes(tokens); }

  void prepare(const float* x, int64_t token, int64_t tokens, uint8_t* prepared) const override {
    wide_.prepare(x, token, tokens, prepared);
  }

  void multiply(const Band& band, const uint8_t* prepared, int64_t tokens, float* sums) const override {
    if (is_regular_ && tokens <= 2 * TOKENS) return direct_.multiply(band, prepared, tokens, sums);
    static thread_local Scratch scratch;
    float* rows = scratch.get<float>(16 * padded_);
    for (int64_t first = 0; first < band.rows; first += 16) {
      const int64_t count = min(16, band.rows - first);
      for (int64_t row = 0; row < count; ++row) {
        Reader reader;
        reader.open(weights_, band, first + row);
        float* out = rows + row * padded_;
        if (is_regular_) direct_.widen(reader, out);
        else widen_ragged(reader, out), std::memset(out + weights_.inputs, 0, 4 * (padded_ - weights_.inputs));
      }
      const uint8_t* next = first + count < band.rows ? band.values + (first + count) * weights_.row_bytes : band.next;
      wide_.multiply({reinterpret_cast<uint8_t*>(rows), count, nullptr, nullptr, next}, prepared, tokens, sums + first);
    }
  }

 private:
  template <class T> void widen_ragged(const Plain<T>& row, float* out) const { convert(row.values, out, weights_.inputs); }
  template <Code CODE> void widen_ragged(const Packed<CODE>& row, float* out) const { row.widen(weights_, out); }

  const Weights weights_;
  const int64_t padded_;
  const Direct<Reader> direct_;
  const Direct<Plain<float>> wide_;
  const bool is_regular_;
};

}  // namespace

std::unique_ptr<Method> float_method(const Weights& weights) {
  switch (weights.code) {
    case Code::e4m3: return std::make_unique<Widened<Packed<Code::e4m3>>>(weights);
    case Code::int8: return std::make_unique<Widened<Packed<Code::int8>>>(weights);
    case Code::int4: return std::make_unique<Widened<Packed<Code::int4>>>(weights);
    case Code::e2m1: return std::make_unique<Widened<Packed<Code::e2m1>>>(weights);
    case Code::plain: break;
  }
  std::unique_ptr<Method> method;
  with_float(weights.type, [&](auto each) {
    using T = decltype(each);
    if (weights.inputs % STEP) method = std::make_unique<Widened<Plain<T>>>(weights);
    else method = std::make_unique<Direct<std::conditional_t<std::is_same_v<T, bf16>, Pairs, Plain<T>>>>(weights);
  });
  return method;
}

}  // namespace native
