// The method for packed weights. A lane's word holds the codes of four neighbouring columns, or of twice four, and each
// is multiplied where it lies in that word: the inputs are divided by its place's worth instead. A run of columns that
// share a scale is summed first, starting from what the zero point takes away, and is then scaled once.
//
// A code under a mask is also a subnormal float of its value times 2 ** -149. AMD's and Arm's CPUs multiply those at
// full speed, which leaves one instruction beside each multiplication. Intel's take a hundred cycles, so they convert.
// No input or code is rounded either way. But to meet subnormals an input is multiplied by 2 ** 90, so from 2 ** 38 on
// it gives a result that is not finite.
#include "matmul/native.h"

namespace native {
namespace {

constexpr int LONGEST = 128;  // columns of a run

// A compiler would otherwise keep an address for each row, and run out of registers.
INLINE const float* opaque(const float* address) {
  asm("" : "+r"(address));
  return address;
}

// While one lives, its thread does not take subnormals for zero, as XLA's do.
class Subnormals {
 public:
  Subnormals() : before_(float_mode()) { set_float_mode(before_ & ~FLUSH_TO_ZERO); }
  ~Subnormals() { set_float_mode(before_); }

 private:
  const uint64_t before_;
};

// Each byte's low half is an e2m1 code, and gives 12 plus twice its value.
INLINE Words e2m1_as_integers(Words bytes) {
  Words table;
  constexpr uint32_t VALUES[4] = {0x0F0E0D0C, 0x18141210, 0x090A0B0C, 0x00040608};
  UNROLL for (int lane = 0; lane < LANES; ++lane) table[lane] = VALUES[lane % 4];
  return look_up(table, bytes & 0x0F0F0F0F);
}

template <Code CODE, bool SUBNORMAL> struct Codes {
  static constexpr int HALVES = CODE == Code::int4 || CODE == Code::e2m1 ? 2 : 1;
  static constexpr float MIDDLE = CODE == Code::int4 ? 8 : CODE == Code::int8 ? 128 : CODE == Code::e2m1 ? 12 : 0;
  // What the inputs are multiplied by, and what the sums then must be.
  static constexpr float BEFORE = SUBNORMAL ? 0x1p90f : 1;
  static constexpr float AFTER = CODE == Code::e4m3 ? (SUBNORMAL ? 0x1p30f : 0x1p8f) : SUBNORMAL ? 0x1p59f : 1;

  // The bit at which a code is multiplied. Only the lowest 24 count as a subnormal's do, and nibbles share four masks.
  static constexpr int place(int half, int byte) {
    return CODE == Code::e4m3 ? 0 : CODE == Code::int4 ? byte % 2 * 8 + half * 4 : byte % 3 * 8;
  }

  // Changes the words for `decode`, before each byte in turn.
  static INLINE void advance(Words& words, int half, int byte) {
    if (CODE == Code::e2m1 && byte == 0) words = e2m1_as_integers(words >> 4 * half);
    if (CODE == Code::int4 && byte == 2) words >>= 16;
  }

  static INLINE Floats decode(Words words, int half, int byte) {
    if constexpr (CODE == Code::e4m3) {  // Its bits are those of a float that is a power of two smaller. None is NaN.
      const Ints top = Ints(words << (24 - 8 * byte));
      return SUBNORMAL ? Floats(Words(top >> 4) & 0x87F00000) : from_f16(narrow(Words(top >> 17) & 0xBF80));
    }
    const uint32_t mask = (CODE == Code::int4 ? 15 : 255) << place(half, byte);
    const Words code = CODE != Code::int4 && byte == 3 ? words >> 24 : words & mask;
    return SUBNORMAL ? Floats(code) : __builtin_convertvector(Ints(code), Floats);
  }
};

// Some vectors of each row. With 4 bits, their low halves are one run of columns and their high halves another.
struct Piece {
  Ints lane_groups[2];  // each lane's group, less the first's
  int32_t byte;
  int32_t skipped;    // A row's last piece may overlap the one before it, by so many bytes.
  int32_t groups[2];  // of each half's first column
};

bool has_runs_of(const Weights& weights, int64_t size) {
  return weights.row_bytes % size == 0 && weights.has_groups_of(size);
}

template <Code CODE, bool SUBNORMAL> class OnCodes : public OnVectors {
  using Format = Codes<CODE, SUBNORMAL>;
  static constexpr int HALVES = Format::HALVES;

 public:
  OnCodes(const Weights& weights, int64_t size)
      : OnVectors(weights, ceil_div(weights.row_bytes, size), size / VECTOR_BYTES), size_(size),
        is_mixed_(weights.groups > 1 && !has_runs_of(weights, size)), pieces_(steps_) {
    unit_ = Format::AFTER / (CODE == Code::e2m1 ? 2 : 1);
    auto group = [&](uint32_t column) { return min(column / uint32_t(weights.block_columns), weights.groups - 1); };
    for (size_t number = 0; number < pieces_.size(); ++number) {
      Piece& piece = pieces_[number];
      piece.byte = min(number * size, weights.row_bytes - size), piece.skipped = number * size - piece.byte;
      for (int half = 0; half < HALVES; ++half) {
        const int64_t column = half * weights.row_bytes + piece.byte;
        piece.groups[half] = group(column);
        for (int lane = 0; is_mixed_ && lane < LANES; lane += 4) {
          const int32_t further = group(column + 4 * lane) - piece.groups[half];
          UNROLL for (int i = 0; i < 4; ++i) piece.lane_groups[half][lane + i] = further;
        }
      }
    }
  }

  int64_t bytes(int64_t tokens) const override { return tokens * steps_ * HALVES * run(size_) * sizeof(Floats); }

  // A tile's tokens are [pieces, halves, run, tokens] vectors. A run begins with what its zero point multiplies.
  void prepare(const float* x, int64_t token, int64_t tokens, uint8_t* prepared) const override {
    int64_t first = token / TOKENS * TOKENS, count;
    while (first + (count = tile_of(tokens - first)) <= token) first += count;
    Floats* to = reinterpret_cast<Floats*>(prepared + bytes(first)) + (token - first);
    for (const Piece& piece : pieces_) {
      UNROLL for (int half = 0; half < HALVES; ++half) {
        Floats total{};
        for (int64_t vector = 0; vector < size_ / VECTOR_BYTES; ++vector) {
          Floats inputs[4];
          load_by_fours(x + half * weights_.row_bytes + piece.byte + vector * VECTOR_BYTES, inputs);
          UNROLL for (int byte = 0; byte < 4; ++byte) {
            const Floats counted = 4 * lane_numbers() >= piece.skipped ? inputs[byte] : Floats{};
            to[(1 + 4 * vector + byte) * count] = counted * (Format::BEFORE / (1 << Format::place(half, byte)));
            total += counted;
          }
        }
        *to = total * ((weights_.has_zeros ? -1 : -Format::MIDDLE) / Format::AFTER), to += run(size_) * count;
      }
    }
  }

  void multiply(const Band& band, const uint8_t* prepared, int64_t tokens, float* sums) const override {
    const Subnormals kept;
    OnVectors::multiply(band, prepared, tokens, sums);
  }

 private:
  static constexpr int64_t run(int64_t size) { return 1 + size / LANES; }  // vectors of one token
  int64_t tile_of(int64_t tokens) const override { return min(TOKENS, int64_t{1} << (63 - __builtin_clzll(tokens))); }

  void add(const Band& band, const uint8_t* x, int64_t tokens, int64_t begin, int64_t end, Floats* lanes,
           Prefetch& prefetch) const override {
    if (!begin) std::memset(lanes, 0, tokens * band.stride() * sizeof(Floats));
    add_tiles(tokens, band, reinterpret_cast<const Floats*>(x), begin, end, lanes, prefetch);
  }

  // Vector i gets elements i, 4 + i, 8 + i and so on.
  static INLINE void load_by_fours(const float* x, Floats* to) {
    constexpr EachLane EACH;
    const Floats a = load(x), b = load(x + LANES), c = load(x + 2 * LANES), d = load(x + 3 * LANES);
    const Floats even[] = {unzip<false>(a, b, EACH), unzip<false>(c, d, EACH)};
    const Floats odd[] = {unzip<true>(a, b, EACH), unzip<true>(c, d, EACH)};
    to[0] = unzip<false>(even[0], even[1], EACH), to[1] = unzip<false>(odd[0], odd[1], EACH);
    to[2] = unzip<true>(even[0], even[1], EACH), to[3] = unzip<true>(odd[0], odd[1], EACH);
  }

  template <int COUNT = TOKENS, class... Arguments> void add_tiles(int64_t count, Arguments&&... arguments) const {
    if constexpr (COUNT > 1) {
      if (count < COUNT) return add_tiles<COUNT / 2>(count, arguments...);
    } else {
      if (size_ == LONGEST) return add_chunk<1, LONGEST>(arguments...);
      if (size_ == VECTOR_BYTES) return add_chunk<1, VECTOR_BYTES>(arguments...);
    }
    add_chunk<COUNT, 0>(arguments...);
  }

  // Adds pieces `begin` to `end` of each row, for COUNT tokens. A piece is unrolled if its SIZE is given.
  template <int COUNT, int SIZE>
  __attribute__((noinline)) void add_chunk(const Band& band, const Floats* x, int64_t begin, int64_t end, Floats* lanes,
                                           Prefetch& prefetch) const {
    // It takes six to eight sums to keep the multipliers busy, so few tokens take both halves at once, or more rows.
    constexpr int BOTH = COUNT <= 2 && CODE == Code::int4 ? 2 : 1, ROWS = COUNT * BOTH > 2 ? 2 : 5 - BOTH;
    const int64_t size = SIZE ? SIZE : size_, stride = run(size) * COUNT;
    const int64_t apart = ceil_div(band.rows, ROWS), groups = weights_.groups, width = band.stride();
    Prefetch ahead = prefetch;
    for (int64_t first = 0; first < apart; ++first) {
      const uint8_t* values[ROWS];
      UNROLL for (int r = 0; r < ROWS; ++r)
        values[r] = band.values + min(first + r * apart, band.rows - 1) * weights_.row_bytes;
      const Floats* inputs = x + begin * HALVES * stride;
      for (const Piece *piece = &pieces_[begin], *stop = piece + (end - begin); piece < stop; ++piece) {
        UNROLL for (int half = 0; half < HALVES; half += BOTH) {
          Floats sums[BOTH][ROWS][COUNT];

          // Visits each sum with its scale or its zero point.
          auto with_each = [&](const float* numbers, auto visit) INLINED {
            auto visit_all = [&](auto by_lane) INLINED {
              UNROLL for (int h = 0; h < BOTH; ++h) {
                const float* own = opaque(numbers + first * groups + piece->groups[half + h]);
                UNROLL for (int r = 0; r < ROWS; ++r, own = opaque(own + apart * groups)) {
                  const Floats number = by_lane(own, piece->lane_groups[half + h]);
                  UNROLL for (int t = 0; t < COUNT; ++t) visit(sums[h][r][t], number, h, r, t);
                }
              }
            };
            if (SIZE != LONGEST && is_mixed_)
              visit_all([](const float* own, Ints which) { return permute(load(own), which); });
            else
              visit_all([](const float* own, Ints) { return splat(*own); });
          };

          auto add_vector = [&](int64_t at, bool begins_line) INLINED {
            if (COUNT == TOKENS && !half) ahead.turn();
            Words words[ROWS];
            UNROLL for (int r = 0; r < ROWS; ++r) {
              if (COUNT < TOKENS && !half && begins_line) __builtin_prefetch(values[r] + at + LEAD);
              words[r] = in_register(load_words(values[r] + at));
            }
            UNROLL for (int byte = 0; byte < 4; ++byte, inputs += COUNT) {
              UNROLL for (int r = 0; r < ROWS; ++r) Format::advance(words[r], half, byte);
              UNROLL for (int h = 0; h < BOTH; ++h) {
                UNROLL for (int t = 0; t < COUNT; ++t) {
                  const Floats input = in_register(inputs[h * stride + t]);
                  UNROLL for (int r = 0; r < ROWS; ++r)
                    sums[h][r][t] = fma_in_place(Format::decode(words[r], half + h, byte), input, sums[h][r][t]);
                }
              }
            }
          };

          UNROLL for (int h = 0; h < BOTH; ++h) {
            UNROLL for (int i = 0; i < ROWS * COUNT; ++i)
              sums[h][i / COUNT][i % COUNT] = Format::MIDDLE ? inputs[h * stride + i % COUNT] : Floats{};
          }
          if (Format::MIDDLE && band.zeros)
            with_each(band.zeros, [](Floats& sum, Floats zero, int, int, int) { sum *= zero; });
          inputs += COUNT;
          const int64_t start = piece->byte;
          if constexpr (SIZE > 0) {
            UNROLL for (int at = 0; at < SIZE; at += VECTOR_BYTES) add_vector(start + at, at % 64 == 0);
          } else {
            int64_t at = start;
            do add_vector(at, true);
            while ((at += VECTOR_BYTES) < start + size);
          }
          inputs += (BOTH - 1) * stride;
          Floats totals[ROWS][COUNT];
          with_each(band.scales, [&](Floats sum, Floats scale, int h, int r, int t) {
            Floats& kept = lanes[t * width + first + r * apart];
            totals[r][t] = fma(sum, scale, h ? totals[r][t] : kept);
            if (h == BOTH - 1) kept = totals[r][t];
          });
        }
      }
    }
    if (COUNT == TOKENS) prefetch = ahead;
  }

  const int64_t size_;   // bytes of a piece
  const bool is_mixed_;  // whether a vector's lanes lie in several groups
  std::vector<Piece> pieces_;
};

template <Code CODE> std::unique_ptr<Method> on_codes(const Weights& weights) {
  int64_t size = LONGEST;
  while (size > VECTOR_BYTES && !has_runs_of(weights, size)) size /= 2;
  if (!HAS_FAST_SUBNORMALS) return std::make_unique<OnCodes<CODE, false>>(weights, size);
  return std::make_unique<OnCodes<CODE, true>>(weights, size);
}

}  // namespace

std::unique_ptr<Method> code_method(const Weights& weights) {
  if (weights.row_bytes < VECTOR_BYTES || weights.row_bytes % 16 || !weights.has_groups_of(16)) return nullptr;
  switch (weights.code) {
    case Code::e4m3: return on_codes<Code::e4m3>(weights);
    case Code::int8: return on_codes<Code::int8>(weights);
    case Code::int4: return on_codes<Code::int4>(weights);
    case Code::e2m1: return on_codes<Code::e2m1>(weights);
    default: return nullptr;
  }
}

}  // namespace native
