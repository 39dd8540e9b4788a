// A product with one matrix, or with each row's own of a stack. A task multiplies a block of rows that share a matrix
// by a band of that matrix, and finishes those results while they are in the cache.
#include "matmul/native.h"

#include <atomic>
#include <numeric>

namespace native {
namespace {

constexpr int64_t BLOCK = 128;  // the most tokens that a task takes
constexpr int64_t UNIT = 16;    // rows

// How large a band may be, for a block of so many tokens.
struct Limits {
  int64_t rows, bytes, tasks_for_a_thread;
};

Limits limits_for(int64_t tokens) {
  if (tokens <= TOKENS) return {384, 1 << 20, 2};  // It is read once, and memory is fastest in long streams.
  return {96, 112 << 10, 3};  // It shares the second cache with the next band, and with the inputs.
}

enum class Activation { none, silu, gelu_tanh };  // in the order of native.py

INLINE Floats activate(Floats x, Activation activation) {
  return x * sigmoid(activation == Activation::silu ? x : 1.5957691216f * fma(0.044715f * x * x, x, x));
}

void widen(const Array& array, int64_t first, int64_t count, float* out) {
  with_stored(array.type, [&](auto each) { convert(array.as<decltype(each)>() + first, out, count); });
}

void widen_integers(const uint8_t* from, int64_t count, float* out) {
  int64_t at = 0;
  for (; at + LANES <= count; at += LANES) store(out + at, __builtin_convertvector(load_bytes(from + at), Floats));
  for (; at < count; ++at) out[at] = from[at];
}

// A single matrix is a stack of one.
Array stacked(const Array& array) {
  return array.rank == 2 ? Array{array.type, array.data, 3, {1, array.dims[0], array.dims[1]}} : array;
}

struct Block {
  int64_t matrix, first, tokens;  // `first` is a place in the rows, as they are sorted by matrix
};

class Product {
 public:
  explicit Product(const Call& call)
      : x_(call.input(0)), values_(stacked(call.input(1))), scales_(stacked(call.input(2))),
        zeros_(stacked(call.input(3))), factors_(stacked(call.input(4))), order_(stacked(call.input(5))),
        added_(call.input(8)), out_(call.output(0)), activation_(Activation(call.integer("activation"))),
        block_rows_(call.integer("block_rows")) {
    describe(Code(call.integer("code")), call.integer("block_columns"));
    sort(call.input(6), call.input(7));
    if (!(method_ = tile_method(weights_)) && !(method_ = code_method(weights_))) method_ = float_method(weights_);
  }

  void run() {
    if (blocks_.empty()) return;
    // Bands are whole units, and as equal as can be. So are the threads' shares of them.
    const int64_t runs = width_ / run_, units = ceil_div(run_, UNIT), others = runs * blocks_.size();
    const Limits limits = limits_for(most_tokens_);
    const int64_t most = max(min(limits.bytes / weights_.row_bytes, limits.rows) / UNIT, 1);
    const int64_t wanted = max(ceil_div(units, most), ceil_div(threads() * limits.tasks_for_a_thread, others));
    const int64_t bands = min(round_up(wanted, threads() / std::gcd(threads(), others)), units);
    parallel_for(others * bands, [&](int64_t task) {
      const int64_t begin = task % bands * units / bands * UNIT, end = (task % bands + 1) * units / bands * UNIT;
      multiply(task / bands / runs, task / bands % runs * run_ + begin, min(end, run_) - begin);
    });
  }

 private:
  void describe(Code code, int64_t block_columns) {
    require(x_.rank == 2 && values_.rank == 3 && out_.rank == 2, "a product's arrays have the wrong ranks");
    const int64_t count = values_.dims[0], rows = values_.dims[1], inputs = x_.dims[1];
    require(x_.size() && rows && block_rows_ > 0 && block_columns > 0, "a product is empty");
    weights_ = {code, x_.type, rows, inputs, inputs, block_columns, ceil_div(inputs, block_columns), bool(zeros_)};
    if (code == Code::plain) {
      values_.expect(x_.type, {count, rows, inputs});
      with_float(x_.type, [&](auto each) { weights_.row_bytes *= sizeof each; });
    } else {
      if (weights_.has_nibbles()) weights_.row_bytes = round_up(inputs, 32) / 2;
      values_.expect(Type::u8, {count, rows, weights_.row_bytes});
      scales_.expect(scales_.type, {count, ceil_div(rows, block_rows_), weights_.groups});
    }
    if (zeros_) zeros_.expect(Type::u8, {count, ceil_div(rows, block_rows_), weights_.groups});
    if (factors_) factors_.expect(Type::f32, {count, rows, 1});
    if (order_) order_.expect(Type::i32, {count, order_.dims[1], inputs});
    if (added_) added_.expect(Type::f32, {out_.dims[0], rows});
    halves_ = activation_ == Activation::none ? 1 : 2, width_ = out_.dims[1];
    ordered_rows_ = order_ ? rows / max(order_.dims[1], 1) : rows;
    require(width_ * halves_ == rows && out_.dims[0] % x_.dims[0] == 0, "a product's result has the wrong shape");
    require(!order_ || ordered_rows_ * order_.dims[1] == rows, "the orders do not divide the rows");
    run_ = std::gcd(width_, ordered_rows_), repeats_ = out_.dims[0] / x_.dims[0];
  }

  // Rows from `live` on, and those that choose no matrix of the stack, are zero and cost nothing.
  void sort(const Array& choices, const Array& live) {
    const int64_t rows = out_.dims[0], count = values_.dims[0];
    const int64_t end = live ? *live.expect(Type::i32, {}).as<int32_t>() : rows;
    const int32_t* chosen = choices ? choices.expect(Type::i32, {rows}).as<int32_t>() : nullptr;
    auto matrix_of = [&](int64_t row) { return row >= end ? count : chosen ? min(uint32_t(chosen[row]), count) : 0; };
    std::vector<int64_t> starts(count + 2);
    for (int64_t row = 0; row < rows; ++row) ++starts[matrix_of(row) + 1];
    for (int64_t matrix = 0; matrix < count; ++matrix) {
      const int64_t tokens = starts[matrix + 1];
      starts[matrix + 1] += starts[matrix], most_tokens_ = max(most_tokens_, tokens);
      const int64_t each = tokens > BLOCK ? round_up(ceil_div(tokens, ceil_div(tokens, BLOCK)), 16) : BLOCK;
      for (int64_t at = 0; at < tokens; at += each)
        blocks_.push_back({matrix, starts[matrix] + at, min(each, tokens - at)});
    }
    sorted_.resize(rows);
    for (int64_t row = 0; row < rows; ++row) sorted_[starts[matrix_of(row)]++] = row;
    with_float(out_.type, [&](auto each) {
      for (int64_t at = count ? starts[count - 1] : 0; at < rows; ++at)
        std::memset(out_.as<decltype(each)>() + sorted_[at] * width_, 0, width_ * sizeof each);
    });
  }

  // Each thread makes its own copy and keeps it for its next task, so it lies in that thread's cache.
  const uint8_t* prepared(int64_t number, int64_t order, int64_t half) const {
    static thread_local struct {
      int64_t call = -1, block, order;
      uint8_t* data;
      Scratch scratch;
    } kept[2];
    static thread_local Scratch rows;
    for (auto& each : kept)
      if (each.call == call_ && each.block == number && each.order == order) return each.data;
    const Block& block = blocks_[number];
    const int64_t inputs = weights_.inputs;
    auto& made = kept[half];
    made.call = call_, made.block = number, made.order = order;
    made.data = made.scratch.get<uint8_t>(method_->bytes(block.tokens));
    float *unsorted = rows.get<float>(2 * inputs + SLACK), *x = unsorted + inputs;
    std::memset(x + inputs, 0, SLACK * sizeof(float));
    for (int64_t token = 0; token < block.tokens; ++token) {
      widen(x_, sorted_[block.first + token] / repeats_ * inputs, inputs, order_ ? unsorted : x);
      if (order_) {
        const uint32_t* sources = order_.as<uint32_t>() + (block.matrix * order_.dims[1] + order) * inputs;
        for (int64_t column = 0; column < inputs; ++column) x[column] = unsorted[min(sources[column], inputs - 1)];
      }
      method_->prepare(x, token, block.tokens, made.data);
    }
    return made.data;
  }

  Band band(int64_t matrix, int64_t first, int64_t rows, int64_t next) const {
    const uint8_t* values = values_.as<uint8_t>() + matrix * weights_.rows * weights_.row_bytes;
    Band band{values + first * weights_.row_bytes, rows, nullptr, nullptr, values + next * weights_.row_bytes};
    if (weights_.code == Code::plain) return band;
    static thread_local Scratch scratch;
    const int64_t groups = weights_.groups, size = (rows + 3) * groups + SLACK, step = block_rows_ == 1 ? rows : 1;
    float *scales = scratch.get<float>(2 * size), *zeros = scales + size;
    for (int64_t row = 0; row < rows; row += step) {
      const int64_t from = (matrix * scales_.dims[1] + (first + row) / block_rows_) * groups, count = step * groups;
      widen(scales_, from, count, scales + row * groups);
      if (zeros_) widen_integers(zeros_.as<uint8_t>() + from, count, zeros + row * groups);
    }
    band.scales = scales, band.zeros = zeros_ ? zeros : nullptr;
    return band;
  }

  // Columns `first` to `first + rows` of a block's results.
  void multiply(int64_t number, int64_t first, int64_t rows) const {
    static thread_local Scratch scratch;
    const Block& block = blocks_[number];
    const int64_t tokens = block.tokens, stride = Band::stride_for(rows), width = width_, outputs = weights_.rows;
    float* sums = scratch.get<float>(halves_ * tokens * stride);
    for (int64_t half = 0; half < halves_; ++half) {
      const int64_t row = half * width + first, next = half + 1 < halves_ ? row + width : first + rows;
      const uint8_t* x = prepared(number, row / ordered_rows_, half);
      float* own = sums + half * tokens * stride;
      method_->multiply(band(block.matrix, row, rows, next), x, tokens, own);
      for (int64_t token = 0; token < tokens && (factors_ || added_); ++token, own += stride) {
        for (int64_t at = 0; at < rows; at += LANES) {
          Floats y = load(own + at);
          if (factors_) y *= load(factors_.as<float>() + block.matrix * outputs + row + at, rows - at);
          if (added_) y += load(added_.as<float>() + sorted_[block.first + token] * outputs + row + at, rows - at);
          store(own + at, y);
        }
      }
    }
    with_float(out_.type, [&](auto each) { finish(block, rows, sums, out_.as<decltype(each)>() + first); });
  }

  template <class T> void finish(const Block& block, int64_t rows, float* sums, T* out) const {
    const int64_t tokens = block.tokens, stride = Band::stride_for(rows), width = width_;
    const int32_t* places = sorted_.data() + block.first;
    const Activation activation = activation_;
    for (int64_t token = 0; token < tokens; ++token, sums += stride) {
      for (int64_t at = 0; token + 4 < tokens && at < rows; at += 64 / sizeof(T))
        __builtin_prefetch(out + places[token + 4] * width + at, 1);
      for (int64_t at = 0; activation != Activation::none && at < rows; at += LANES)
        store(sums + at, activate(load(sums + at), activation) * load(sums + tokens * stride + at));
      convert(sums, out + places[token] * width, rows);
    }
  }

  static inline std::atomic<int64_t> calls_{0};
  const int64_t call_ = calls_++;
  const Array x_, values_, scales_, zeros_, factors_, order_, added_, out_;
  const Activation activation_;
  const int64_t block_rows_;
  Weights weights_;
  int64_t width_, halves_;   // of the result. With an activation, the gate's rows and the up rows are a half each.
  int64_t ordered_rows_;     // rows that share an order of their inputs
  int64_t run_;              // No band crosses a multiple of this.
  int64_t repeats_;          // rows of the result for each of x
  int64_t most_tokens_ = 0;  // of one matrix
  std::vector<int32_t> sorted_;
  std::vector<Block> blocks_;
  std::unique_ptr<Method> method_;
};

}  // namespace

// x, a `Matrix`'s five arrays, each row's choice in their stack, `live`, and an addend.
KERNEL(product) { Product(call).run(); }

// Each token's weighted sum of its pairs' results, in the order of its choices. Those of other devices are left out.
KERNEL(mix) {
  const Array results = call.input(0), choices = call.input(1), weights = call.input(2), out = call.output(0);
  const int64_t tokens = out.dims[0], width = out.dims[1], top_k = choices.dims[1], count = call.integer("experts");
  const float* terms = results.expect(Type::f32, {tokens * top_k, width}).as<float>();
  const int32_t* chosen = choices.expect(Type::i32, {tokens, top_k}).as<int32_t>();
  const float* weight = weights.expect(Type::f32, {tokens, top_k}).as<float>();
  float* mixed = out.expect(Type::f32, {tokens, width}).as<float>();
  for_rows(tokens, top_k * width, [&](int64_t token) {
    for (int64_t at = 0; at < width; at += LANES) {
      Floats total{};
      for (int64_t pair = token * top_k; pair < (token + 1) * top_k; ++pair)
        if (chosen[pair] < count) total = fma(splat(weight[pair]), load(terms + pair * width + at, width - at), total);
      store(mixed + token * width + at, total, width - at);
    }
  });
}

}  // namespace native
