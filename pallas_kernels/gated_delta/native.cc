// The gated delta rule. A task takes one head of one sequence, token by token.
//
// That is a fiftieth of a model's arithmetic, so prompts get no chunked form. Every token then has the same operations
// in the same order, whether it is of a prompt, decoded or a draft, and however the prompt was cut.
#include "runtime/native/rows.h"
#include "runtime/native/runs.h"

namespace native {
namespace {

constexpr float NORM_EPSILON = 1e-6f;  // as in reference.py
// A state's columns are independent, so a strip of them stays in the nearest cache while a block of tokens passes.
constexpr int VECTORS = 4, STRIP = VECTORS * LANES, BLOCK = 16;

// K rows of STRIP columns.
struct Strip {
  float* data;
  int64_t rows, stride;

  INLINE void apply(float decay, const float* key, const Floats (&update)[VECTORS]) const {
    float* row = data;
    for (int64_t d = 0, count = rows, step = stride; d < count; ++d, row += step) {
      const Floats k = splat(key[d]);
      UNROLL for (int i = 0; i < VECTORS; ++i) store(row + i * LANES, fma(k, update[i], load(row + i * LANES) * decay));
    }
  }

  INLINE void recall(const float* query, const float* key, Floats (&by_query)[VECTORS], Floats (&by_key)[VECTORS]) const {
    const float* row = data;
    for (int64_t d = 0; d < rows; ++d, row += stride) {
      const Floats q = splat(query[d]), k = splat(key[d]);
      UNROLL for (int i = 0; i < VECTORS; ++i) {
        const Floats part = load(row + i * LANES);
        by_query[i] = fma(q, part, by_query[i]), by_key[i] = fma(k, part, by_key[i]);
      }
    }
  }
};

struct Token {
  float *query, *key;  // of unit length, and the query over the root of K
  float *value, *out;  // in whole strips. The value is replaced by the update.
  float decay, beta, overlap;

  void advance(const Strip& strip, int64_t column) const {
    Floats by_query[VECTORS] = {}, by_key[VECTORS] = {}, update[VECTORS];
    strip.recall(query, key, by_query, by_key);
    UNROLL for (int i = 0; i < VECTORS; ++i) {
      update[i] = (load(value + column + i * LANES) - by_key[i] * decay) * beta;
      store(value + column + i * LANES, update[i]);
      store(out + column + i * LANES, fma(splat(overlap), update[i], by_query[i] * decay));
    }
    strip.apply(decay, key, update);
  }
};

float dot(const float* a, const float* b, int64_t size) {
  Floats sums{};
  for (int64_t i = 0; i < size; i += LANES) sums = fma(load(a + i, size - i), load(b + i, size - i), sums);
  return sum(sums);
}

void to_length(float length, float* x, int64_t size) {
  const float factor = length / __builtin_sqrtf(dot(x, x, size) + NORM_EPSILON);
  for (int64_t i = 0; i < size; i += LANES) store(x + i, load(x + i, size - i) * factor, size - i);
}

struct Rule {
  const Array out, state, homes;  // Without `homes`, slot s has entry s of the state.
  const int64_t tokens, heads, key_dim, value_dim, padded, entry;
  const Runs runs;
  const PartialSums qkv, a, b, gate;
  const Array a_log, dt_bias, norm_weight, held;
  const int64_t key_heads;
  const float eps;

  static Array own(const Call& call, int index) { return call.input(Runs::INPUTS + 1 + index); }  // after the state

  explicit Rule(const Call& call)
      : out(call.output(0)), state(call.output(1)), homes(own(call, 7)),
        tokens(out.dims[0]), heads(state.dims[1]), key_dim(state.dims[2]),
        value_dim(state.dims[3]), padded(round_up(value_dim, STRIP)), entry(key_dim + value_dim + 1),
        runs(call, tokens, (homes ? homes : state).dims[0]), qkv(own(call, 0), 1, 0, own(call, 0).dims[1]),
        a(own(call, 1), 1, call.integer("a_start"), heads), b(own(call, 2), 1, call.integer("b_start"), heads),
        gate(own(call, 5), 1, call.integer("gate_start"), heads * value_dim), a_log(own(call, 3)), dt_bias(own(call, 4)),
        norm_weight(own(call, 6)), held(runs.most_drafts ? call.output(2) : Array{}),
        key_heads((qkv.width - heads * value_dim) / max(2 * key_dim, 1)), eps(call.real("eps")) {
    state.expect(Type::f32, {state.dims[0], heads, key_dim, value_dim});
    out.expect(out.type, {tokens, heads, value_dim});
    a_log.expect(Type::f32, {heads});
    dt_bias.expect(Type::f32, {heads});
    if (homes) {
      const int32_t* first = homes.expect(Type::i32, {homes.dims[0]}).as<int32_t>();
      for (int64_t slot = 0; slot < homes.dims[0]; ++slot) require(0 <= first[slot] && first[slot] < state.dims[0], "a home lies outside the state");
    }
    if (gate.array) norm_weight.expect(Type::f32, {value_dim});
    if (held) held.expect(Type::f32, {held.dims[0], runs.most_drafts, heads, entry});
    require(key_heads > 0 && heads % key_heads == 0, "the queries, keys and values do not fit the state");
    const bool fits = qkv.rows == tokens && a.rows == tokens && b.rows == tokens && (!gate.array || gate.rows == tokens);
    require(fits, "the inputs differ in their count of tokens");
  }

  void read(int64_t at, int64_t head, Token& token) const {
    const int64_t key_head = head / (heads / key_heads);
    qkv.read(at, key_head * key_dim, key_dim, token.query);
    qkv.read(at, (key_heads + key_head) * key_dim, key_dim, token.key);
    qkv.read(at, 2 * key_heads * key_dim + head * value_dim, value_dim, token.value);
    std::memset(token.value + value_dim, 0, (padded - value_dim) * sizeof(float));
    to_length(1 / __builtin_sqrtf(key_dim), token.query, key_dim);
    to_length(1, token.key, key_dim);
    token.overlap = dot(token.query, token.key, key_dim);
    float x, y;
    a.read(at, head, 1, &x), b.read(at, head, 1, &y);
    x += dt_bias.as<float>()[head];
    const float softplus = (x > 0 ? x : 0) + __builtin_log1pf(__builtin_expf(-__builtin_fabsf(x)));
    token.decay = __builtin_expf(-__builtin_expf(a_log.as<float>()[head]) * softplus);
    token.beta = 1 / (1 + __builtin_expf(-y));
  }

  void write(int64_t at, int64_t head, const Token& token) const {
    float *y = token.out, *z = token.value;
    if (gate.array) {
      rms_norm(y, norm_weight.as<float>(), 0, eps, value_dim, y);
      gate.read(at, head * value_dim, value_dim, z);
      for (int64_t i = 0; i < value_dim; i += LANES) store(y + i, load(y + i) * (load(z + i) * sigmoid(load(z + i))));
    }
    with_float(out.type, [&](auto t) { convert(y, out.as<decltype(t)>() + (at * heads + head) * value_dim, value_dim); });
  }

  void advance(const Run& run, int64_t head) const {
    // One token changes the state where it lies. More work on a copy, strip after strip: a strip's rows in the slot
    // would crowd into a few of the cache's sets, and drafts must not reach it.
    const bool in_place = run.end - run.start == 1 && padded == value_dim;
    static thread_local Scratch scratch;
    float* copy = scratch.get<float>(key_dim * padded + BLOCK * 2 * (key_dim + padded));
    const int64_t index = homes ? homes.as<int32_t>()[run.slot] : run.slot;
    float* home = state.as<float>() + (index * heads + head) * key_dim * value_dim;
    auto strip = [&](int64_t column) {
      return in_place ? Strip{home + column, key_dim, value_dim} : Strip{copy + column * key_dim, key_dim, STRIP};
    };
    auto each_vector = [&](auto body) {  // with its places in the slot and in the copy, and the columns from it on
      for (int64_t d = 0; d < key_dim && !in_place; ++d)
        for (int64_t i = 0; i < padded; i += LANES)
          body(home + d * value_dim + i, copy + (i / STRIP * key_dim + d) * STRIP + i % STRIP, value_dim - i);
    };
    auto draft = [&](int64_t rank) { return held.as<float>() + ((run.slot * runs.most_drafts + rank) * heads + head) * entry; };

    if (!run.resumed) std::memset(home, 0, key_dim * value_dim * sizeof(float));
    for (int64_t i = 0; i < key_dim * value_dim && in_place; i += 16) __builtin_prefetch(home + i, 1, 2);  // in order
    each_vector([](const float* from, float* to, int64_t count) { store(to, load(from, count)); });
    for (int64_t column = 0; column < padded; column += STRIP) {
      for (int64_t rank = 0; rank < run.accepted; ++rank) {
        Floats update[VECTORS];
        for (int i = 0, at = column; i < VECTORS; ++i, at += LANES) update[i] = load(draft(rank) + key_dim + at, value_dim - at);
        strip(column).apply(draft(rank)[entry - 1], draft(rank), update);
      }
    }

    Token block[BLOCK];
    float *wide = copy + key_dim * padded, *narrow = wide + BLOCK * 2 * padded;
    for (Token& token : block) {
      token.value = wide, token.out = wide + padded, token.query = narrow, token.key = narrow + key_dim;
      wide += 2 * padded, narrow += 2 * key_dim;
    }
    for (int64_t first = run.start, count; first < run.end; first += count) {
      count = min(BLOCK, (first < run.settled ? run.settled : run.end) - first);
      for (int64_t i = 0; i < count; ++i) read(first + i, head, block[i]);
      for (int64_t column = 0; column < padded; column += STRIP)
        for (int64_t i = 0; i < count; ++i) block[i].advance(strip(column), column);
      for (int64_t i = 0; i < count; ++i) {
        if (first >= run.settled) {
          float* kept = draft(first + i - run.settled);
          convert(block[i].key, kept, key_dim), convert(block[i].value, kept + key_dim, value_dim);
          kept[entry - 1] = block[i].decay;
        }
        write(first + i, head, block[i]);
      }
      if (first + count == run.settled)
        each_vector([](float* to, const float* from, int64_t count) { store(to, load(from), count); });
    }
  }
};

}  // namespace

KERNEL(gated_delta) {
  const Rule rule(call);
  rule.runs.clear_padding(rule.out);
  // By head first, so that each thread's share has as much of a prompt as the others'.
  parallel_for(rule.heads * rule.runs.size, [&](int64_t task) {
    if (const Run run = rule.runs[task % rule.runs.size]; run.start < run.end) rule.advance(run, task / rule.runs.size);
  });
}

}  // namespace native
