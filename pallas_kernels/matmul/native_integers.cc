// The method for 4-bit weights and 16-bit activations on x86, where widening codes to floats is slower than memory.
//
// Each 16 inputs become integers of 23 bits with one exponent, and those are cut into three bytes. That holds every
// bfloat16 down to 2 ** -14 of the largest of the 16 exactly, and smaller ones to within 2 ** -22 of it, which is about
// what a float32 sum with the largest would keep of them. Their products with the codes are summed exactly.
#include "matmul/native.h"

#ifdef X86
namespace native {
namespace {

constexpr int SPAN = 128;   // Bytes of a row, in four vectors. Their low halves are one piece, and their high halves another.
constexpr int TOKENS = 8;   // that share the unpacking of a piece
constexpr int CHUNK = 2;    // spans of those tokens that stay in the first cache, while rows pass
constexpr int ROWS = 2;

typedef int32_t Eight __attribute__((vector_size(32)));

// A token's inputs to one piece. Each of the eight lanes has 16: four bytes in each of four vectors.
struct Inputs {
  __m256i digits[3][4];  // worth 1, 2 ** 8 and 2 ** 15
  __m256 sum, unit;      // of a lane's integers, and what 1 is worth
};

struct Piece {
  Eight groups;  // each lane's, less the first
  int32_t first_group, byte;
  int32_t column, begin;  // A row's last span overlaps the one before it, so its first `begin` columns do not count.
};

// With TRANSPOSED, each lane gets 16 neighbouring columns, and so may have a scale of its own.
template <bool TRANSPOSED> constexpr int column_of(int vector, int lane) {
  return TRANSPOSED ? lane % 4 * 32 + lane / 4 * 16 + vector * 4 : vector * 32 + lane * 4;
}

template <Code CODE, bool TRANSPOSED, bool HIGH> INLINE void unpack(const uint8_t* from, __m256i* codes) {
  UNROLL for (int i = 0; i < 4; ++i) codes[i] = read<__m256i>(from + 32 * i);
  if constexpr (TRANSPOSED) {
    const __m256i a = _mm256_unpacklo_epi32(codes[0], codes[1]), b = _mm256_unpackhi_epi32(codes[0], codes[1]);
    const __m256i c = _mm256_unpacklo_epi32(codes[2], codes[3]), d = _mm256_unpackhi_epi32(codes[2], codes[3]);
    codes[0] = _mm256_unpacklo_epi64(a, c), codes[1] = _mm256_unpackhi_epi64(a, c);
    codes[2] = _mm256_unpacklo_epi64(b, d), codes[3] = _mm256_unpackhi_epi64(b, d);
  }
  // An e2m1 code becomes 12 plus twice its value.
  const __m256i e2m1 = _mm256_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0,  //
                                        12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
  UNROLL for (int i = 0; i < 4; ++i) {
    codes[i] = (HIGH ? _mm256_srli_epi16(codes[i], 4) : codes[i]) & _mm256_set1_epi8(15);
    if constexpr (CODE == Code::e2m1) codes[i] = _mm256_shuffle_epi8(e2m1, codes[i]);
  }
}

template <Code CODE, bool TRANSPOSED> class OnIntegers : public Method {
 public:
  explicit OnIntegers(const Weights& weights) : weights_(weights), spans_(ceil_div(weights.row_bytes, SPAN)) {
    pieces_.resize(2 * spans_);
    for (int64_t number = 0; number < 2 * spans_; ++number) {
      Piece& piece = pieces_[number];
      piece.byte = min(number / 2 * SPAN, weights.row_bytes - SPAN);
      piece.column = piece.byte + number % 2 * weights.row_bytes;
      piece.begin = number / 2 * SPAN - piece.byte;
      auto group = [&](int at) { return min(uint32_t(piece.column + at) / uint32_t(weights.block_columns), weights.groups - 1); };
      piece.first_group = group(0);
      for (int lane = 0; lane < 8 * TRANSPOSED; ++lane) piece.groups[lane] = group(column_of<true>(0, lane)) - group(0);
    }
  }

  int64_t bytes(int64_t tokens) const override { return tokens * 2 * spans_ * sizeof(Inputs); }

  void prepare(const float* x, int64_t token, int64_t tokens, uint8_t* prepared) const override {
    const int64_t first = token / TOKENS * TOKENS, count = min(TOKENS, tokens - first);
    Inputs* to = reinterpret_cast<Inputs*>(prepared + bytes(first)) + token - first;
    for (const Piece& piece : pieces_) cut(x + piece.column, piece.begin, *to), to += count;
  }

  void multiply(const Band& band, const uint8_t* prepared, int64_t tokens, float* sums) const override {
    __m256 lanes[BAND * TOKENS];
    for (int64_t first = 0; first < tokens; first += TOKENS) {
      const int64_t count = min(TOKENS, tokens - first), chunk = count > 2 ? CHUNK * TOKENS / count : spans_;
      const Inputs* x = reinterpret_cast<const Inputs*>(prepared + bytes(first));
      std::memset(lanes, 0, round_up(band.rows, 4) * count * sizeof(__m256));
      for (int64_t span = 0; span < spans_; span += chunk) {
        if (count == 1) add_chunk<true>(band, x, 1, span, min(span + chunk, spans_), lanes);
        else add_chunk<false>(band, x, count, span, min(span + chunk, spans_), lanes);
      }
      for (int64_t token = 0; token < count; ++token) {
        for (int64_t row = 0; row < band.rows; row += 4) {
          auto of = [&](int i) { return lanes[(row + i) * count + token]; };
          const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(of(0), of(1)), _mm256_hadd_ps(of(2), of(3)));
          _mm_storeu_ps(sums + (first + token) * BAND + row, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
        }
      }
    }
  }

 private:
  static void cut(const float* x, int begin, Inputs& to) {
    Eight values[4][4], largest{}, sum{};
    for (int vector = 0; vector < 4; ++vector) {
      Eight columns;
      UNROLL for (int lane = 0; lane < 8; ++lane) columns[lane] = column_of<TRANSPOSED>(0, lane);
      columns += column_of<TRANSPOSED>(vector, 0);
      UNROLL for (int byte = 0; byte < 4; ++byte) {
        const Eight value = Eight(_mm256_i32gather_ps(x + byte, __m256i(columns), 4)) & (columns >= begin);
        values[vector][byte] = value, largest = largest > (value & 0x7F800000) ? largest : value & 0x7F800000;
      }
    }
    const Eight exponent = largest > 32 << 23 ? largest >> 23 : 32;  // biased, and such that the unit is normal
    const __m256 inverse = __m256((254 + 21 - exponent) << 23);
    for (int vector = 0; vector < 4; ++vector) {
      __m256i digits[3] = {};
      UNROLL for (int byte = 0; byte < 4; ++byte) {
        const Eight whole = Eight(_mm256_cvtps_epi32(__m256(values[vector][byte]) * inverse)), carried = whole + 128;
        const Eight parts[3] = {whole & 255, carried >> 8 & 127, carried >> 15 & 255};  // The first and last are signed.
        UNROLL for (int digit = 0; digit < 3; ++digit) digits[digit] |= _mm256_slli_epi32(__m256i(parts[digit]), 8 * byte);
        sum += whole;
      }
      UNROLL for (int digit = 0; digit < 3; ++digit) to.digits[digit][vector] = digits[digit];
    }
    // The unit is negative, since 16 bits can hold a digit's worth of 2 ** 15 only as a negative number.
    const __m256 unit = -__m256((exponent - 21 - (CODE == Code::e2m1)) << 23);
    to.sum = _mm256_cvtepi32_ps(__m256i(sum)), to.unit = exponent == 255 ? _mm256_set1_ps(__builtin_nanf("")) : unit;
  }

  static INLINE __m256 by_lane(const float* row, const Piece& piece) {
    if constexpr (!TRANSPOSED) return _mm256_set1_ps(row[piece.first_group]);
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(row + piece.first_group), __m256i(piece.groups));
  }

  // `x` is [pieces, tokens] and `lanes` [rows, tokens].
  template <bool ALONE> __attribute__((noinline)) void add_chunk(const Band& band, const Inputs* x, int64_t tokens,
                                                               int64_t begin, int64_t end, __m256* lanes) const {
    if (ALONE) tokens = 1;
    const int64_t apart = ceil_div(band.rows, ROWS);
    for (int64_t first = 0; first < apart; ++first) {
      const uint8_t* values[ROWS];
      const float *scales[ROWS], *zeros[ROWS];
      __m256* sums[ROWS];
      UNROLL for (int r = 0; r < ROWS; ++r) {
        const int64_t row = min(first + r * apart, band.rows - 1);
        values[r] = band.values + row * weights_.row_bytes, sums[r] = lanes + (first + r * apart) * tokens;
        scales[r] = band.scales + row * weights_.groups, zeros[r] = band.zeros + row * weights_.groups;
      }
      // The same columns, some rows on: in this band, or else in the next.
      const int64_t lead = min(ceil_div(2048, weights_.row_bytes), apart);
      const int64_t ahead = first + lead < apart ? lead * weights_.row_bytes : band.next - band.values + (lead - apart) * weights_.row_bytes;
      for (int64_t span = begin; span < end; ++span) {
        auto add_piece = [&](auto high) __attribute__((always_inline)) {
          const Piece& piece = pieces_[2 * span + high];
          __m256i codes[ROWS][4];
          UNROLL for (int r = 0; r < ROWS; ++r) {
            __builtin_prefetch(values[r] + piece.byte + ahead + 64 * high);
            unpack<CODE, TRANSPOSED, high>(values[r] + piece.byte, codes[r]);
          }
          for (int64_t token = 0; token < tokens; ++token) {
            const Inputs& inputs = x[(2 * span + high) * tokens + token];
            __m256i totals[ROWS] = {};
            UNROLL for (int digit = 0; digit < 3; ++digit) {
              __m256i partial[ROWS] = {};  // At most 8 * 24 * 128, which 16 bits hold.
              UNROLL for (int i = 0; i < 4; ++i) {
                const __m256i digits = in_register(inputs.digits[digit][i]);
                UNROLL for (int r = 0; r < ROWS; ++r)
                  partial[r] = in_register(_mm256_add_epi16(partial[r], _mm256_maddubs_epi16(codes[r][i], digits)));
              }
              const __m256i worth = _mm256_set1_epi16(digit == 2 ? -32768 : digit ? -256 : -1);
              UNROLL for (int r = 0; r < ROWS; ++r) totals[r] = _mm256_add_epi32(totals[r], _mm256_madd_epi16(partial[r], worth));
            }
            UNROLL for (int r = 0; r < ROWS; ++r) {
              const __m256 zero = CODE == Code::e2m1 ? _mm256_set1_ps(12) : by_lane(zeros[r], piece);
              const __m256 centred = _mm256_fmadd_ps(zero, inputs.sum, _mm256_cvtepi32_ps(totals[r]));
              sums[r][token] = _mm256_fmadd_ps(centred, by_lane(scales[r], piece) * inputs.unit, sums[r][token]);
            }
          }
        };
        add_piece(std::false_type{}), add_piece(std::true_type{});
      }
    }
  }

  const Weights weights_;
  const int64_t spans_;
  std::vector<Piece> pieces_;
};

}  // namespace

std::unique_ptr<Method> integer_method(const Weights& weights) {
  if (!weights.has_nibbles() || weights.type == Type::f32) return nullptr;
  if (weights.row_bytes < SPAN || !weights.has_groups_of(16)) return nullptr;
  if (weights.code == Code::e2m1) return std::make_unique<OnIntegers<Code::e2m1, true>>(weights);
  if (weights.groups == 1 || (weights.has_groups_of(SPAN) && weights.row_bytes % SPAN == 0))
    return std::make_unique<OnIntegers<Code::int4, false>>(weights);
  return std::make_unique<OnIntegers<Code::int4, true>>(weights);
}

}  // namespace native
#else
std::unique_ptr<native::Method> native::integer_method(const Weights&) { return nullptr; }
#endif
