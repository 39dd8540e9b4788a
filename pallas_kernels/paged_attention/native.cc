// Attention that reads the pool in place, in float32.
//
// Keys are taken in segments that begin at fixed positions. Each gives a row a softmax of its own, and those are merged
// in order. So a token's result has the same bits in a decode and in any chunk of a prefill, on any number of threads.
#include "runtime/native/kernel.h"

namespace native {
namespace {

constexpr int SEGMENT = 128;                         // keys
constexpr int TILE_ROWS = REGISTERS == 32 ? 6 : 3;   // A tile's sums and one row of operands fill the registers.
constexpr int TILE_VECTORS = 4, STRIP = TILE_VECTORS * LANES;  // keys that are widened at a time, and stay in L1
constexpr int VALUE_STRIP = 64;
constexpr int TASK_ROWS = 96;                        // tokens times query heads, which share each widened key
constexpr int AHEAD = 24;                            // Pages lie apart, so rows are fetched this many before their turn.
constexpr int64_t MOST_PARTIALS = 16 << 20;          // floats

struct Rows {
  float* data;
  int64_t stride;
  float* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row, int64_t column) const { return {(*this)[row] + column, stride}; }
};

// Rows where they lie in the pool. Reading one fetches the same columns of a later one.
template <class T> struct Pooled {
  const T* const* rows;
  int64_t column;
  INLINE const T* operator[](int64_t row) const {
    UNROLL for (int at = 0; at < STRIP; at += 64 / sizeof(T)) __builtin_prefetch(rows[row + AHEAD] + column + at);
    return rows[row] + column;
  }
  Pooled from(int64_t row, int64_t columns) const { return {rows + row, column + columns}; }
};

template <int ROWS, int VECTORS, class Right> void multiply_tile(Rows a, Right b, Rows out, int64_t depth, bool adds) {
  Floats sums[ROWS][VECTORS];
  UNROLL for (int r = 0; r < ROWS; ++r)
    UNROLL for (int v = 0; v < VECTORS; ++v) sums[r][v] = adds ? load(out[r] + v * LANES) : Floats{};
  for (int64_t k = 0; k < depth; ++k) {
    Floats left[ROWS];
    UNROLL for (int r = 0; r < ROWS; ++r) left[r] = splat(a[r][k]);
    const auto* row = b[k];
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      Floats right = load(row + v * LANES);
      UNROLL for (int r = 0; r < ROWS; ++r) sums[r][v] = fma(left[r], right, sums[r][v]);
    }
  }
  UNROLL for (int r = 0; r < ROWS; ++r)
    UNROLL for (int v = 0; v < VECTORS; ++v) store(out[r] + v * LANES, sums[r][v]);
}

// [rows, depth] by [depth, columns], for whole vectors of columns, or whole strips of a pool's.
// Each sum runs in order, whatever the tile.
template <int ROWS = TILE_ROWS, class Right>
void multiply(Rows a, Right b, Rows out, int64_t rows, int64_t columns, int64_t depth, bool adds) {
  const int64_t whole = rows - rows % ROWS;
  for (int64_t column = 0; column < columns;) {
    const bool is_wide = column + STRIP <= columns;
    auto tile = multiply_tile<ROWS, TILE_VECTORS, Right>;
    if constexpr (std::is_same_v<Right, Rows>) tile = is_wide ? tile : multiply_tile<ROWS, 1, Right>;
    for (int64_t row = 0; row < whole; row += ROWS)
      tile(a.from(row, 0), b.from(0, column), out.from(row, column), depth, adds);
    column += is_wide ? STRIP : LANES;
  }
  if constexpr (ROWS > 1)
    if (whole < rows) multiply<ROWS - 1>(a.from(whole, 0), b, out.from(whole, 0), rows - whole, columns, depth, adds);
}

// LANES keys become columns.
template <class T> void transpose_keys(const T* const* keys, int64_t size, Rows out) {
  Floats block[LANES];
  int64_t k = 0;
  if constexpr (std::is_same_v<T, bf16>) {  // Pairs of channels move together.
    for (; k + 2 * LANES <= size; k += 2 * LANES) {
      UNROLL for (int i = 0; i < LANES; ++i) block[i] = read<Floats>(keys[i] + k);
      transpose(block);
      UNROLL for (int i = 0; i < LANES; ++i) {
        store(out[k + 2 * i], even(Words(block[i])));
        store(out[k + 2 * i + 1], odd(Words(block[i])));
      }
    }
  }
  for (; k + LANES <= size; k += LANES) {
    UNROLL for (int i = 0; i < LANES; ++i) block[i] = load(keys[i] + k);
    transpose(block);
    UNROLL for (int i = 0; i < LANES; ++i) store(out[k + i], block[i]);
  }
  for (; k < size; ++k)
    for (int i = 0; i < LANES; ++i) out[k][i] = load(keys[i] + k, 1)[0];
}

struct Range {
  int64_t begin, end;
  Range within(Range other) const { return {max(begin, other.begin), min(end, other.end)}; }
  int64_t size() const { return max(end - begin, 0); }
};

// Some tokens of one sequence, with the query heads of one KV head.
struct Task {
  int64_t sequence, head;
  Range tokens, keys;
  float* partials;  // Where its segments' softmaxes go, if other tasks have the rest of its keys.
};

struct Attention {
  explicit Attention(const Call& call);
  Range visible(int64_t sequence, int64_t token) const;
  template <class Visit> void each_task(Visit visit) const;
  template <class T> void locate(const Task& task, Range positions, const T** keys) const;
  template <class T> void attend(const Task& task) const;
  void merge(Rows softmaxes, Rows others, int64_t rows) const;
  void finish(const Task& task, Rows softmaxes) const;
  float scale_of(const Array& scales, int64_t head) const { return scales ? scales.as<float>()[head % scales.size()] : 1; }
  int64_t offset_of(const Task& task, int64_t row) const {
    return ((task.tokens.begin + row / group) * heads + task.head * group + row % group) * size;
  }

  const Array q, pool, table, starts, lengths, table_rows, ahead, k_scales, v_scales, out;
  const int64_t heads, size, kv_heads, page_size, group, window;
  // A row's softmax is its weighted values, in `padded` floats, and then its top score and its weights' total.
  const int64_t padded, top, total, stride;
  const float scale;
};

Attention::Attention(const Call& call)
    : q(call.input(0)), pool(call.input(1)), table(call.input(2)), starts(call.input(3)), lengths(call.input(4)),
      table_rows(call.input(5)), ahead(call.input(6)), k_scales(call.input(7)), v_scales(call.input(8)),
      out(call.output(0)), heads(q.dims[1]), size(q.dims[2]), kv_heads(pool.dims[2]), page_size(pool.dims[3]),
      group(heads / max(kv_heads, 1)), window(call.integer("window")), padded(round_up(size, LANES)), top(padded),
      total(padded + 1), stride(padded + LANES), scale(call.real("scale")) {
  const int64_t tokens = q.dims[0], sequences = lengths.dims[0];
  out.expect(q.type, {tokens, heads, size});
  pool.expect(pool.type, {pool.dims[0], 2, kv_heads, page_size, size});
  require(group > 0 && group * kv_heads == heads, "the KV heads do not divide the query heads");
  require(page_size > 0 && !(page_size & (page_size - 1)), "the page size is not a power of two");
  table.expect(Type::i32, {table.dims[0], table.dims[1]});
  starts.expect(Type::i32, {sequences + 1});
  for (const Array& each : {lengths, table_rows}) each.expect(Type::i32, {sequences});
  if (ahead) ahead.expect(Type::i32, {tokens});
  for (const Array& scales : {k_scales, v_scales})
    if (scales) scales.expect(Type::f32, {scales.size() == 1 ? 1 : kv_heads});
  for (int64_t s = 0; s <= sequences; ++s) {
    const int32_t* start = starts.as<int32_t>() + s;
    require(*start >= (s ? start[-1] : 0) && *start <= tokens, "the query starts do not rise within the step");
    require(s == sequences || uint64_t(table_rows.as<int32_t>()[s]) < uint64_t(table.dims[0]), "a row lies outside the table");
  }
}

Range Attention::visible(int64_t sequence, int64_t token) const {
  const int64_t length = lengths.as<int32_t>()[sequence], next = length - starts.as<int32_t>()[sequence + 1] + token + 1;
  const Range wanted{window ? next - window : 0, next + (ahead ? ahead.as<int32_t>()[token] : 0)};
  return wanted.within({0, min(length, table.dims[1] * page_size)});
}

template <class Visit> void Attention::each_task(Visit visit) const {
  const int64_t each = max(TASK_ROWS / group, 1);
  for (int64_t sequence = 0; sequence < lengths.size(); ++sequence) {
    const Range run{starts.as<int32_t>()[sequence], starts.as<int32_t>()[sequence + 1]};
    for (int64_t head = 0; head < kv_heads; ++head) {
      for (int64_t last = run.end; last > run.begin; last -= each) {  // The longest come first.
        Task task{sequence, head, run.within({last - each, last})};
        task.keys = visible(sequence, task.tokens.begin);
        for (int64_t token = task.tokens.begin; token < last; ++token)
          task.keys.end = max(task.keys.end, visible(sequence, token).end);
        visit(task);
      }
    }
  }
}

// The key at each position, or the nearest of the task's own.
template <class T> void Attention::locate(const Task& task, Range positions, const T** keys) const {
  const int32_t* pages = table.as<int32_t>() + table_rows.as<int32_t>()[task.sequence] * table.dims[1];
  for (int64_t position = positions.begin; position < positions.end;) {
    const int64_t own = min(max(position, task.keys.begin), task.keys.end - 1), offset = own & (page_size - 1);
    const int64_t page = pages[own >> __builtin_ctzll(page_size)];
    require(uint64_t(page) < uint64_t(pool.dims[0]), "a page lies outside the pool");
    const T* key = pool.as<const T>() + ((page * 2 * kv_heads + task.head) * page_size + offset) * size;
    const int64_t run = own == position ? min(page_size - offset, min(positions.end, task.keys.end) - own) : 1;
    for (int64_t i = 0; i < run; ++i) *keys++ = key + i * size;
    position += run;
  }
}

template <class T> void Attention::attend(const Task& task) const {
  static thread_local Scratch scratch;
  const int64_t rows = task.tokens.size() * group, plane = kv_heads * page_size * size;
  constexpr int64_t SCORES = SEGMENT + LANES;  // Rows a power of two apart would share the cache's sets.
  const Rows queries{scratch.get<float>(rows * (3 * stride + SCORES) + padded * max(STRIP, VALUE_STRIP)), stride};
  const Rows merged = queries.from(rows, 0), latest = merged.from(rows, 0), scores{latest[rows], SCORES};
  const Rows keys{scores[rows], STRIP}, values{scores[rows], padded};

  const float factor = scale * scale_of(k_scales, task.head);
  for (int64_t row = 0; row < rows; ++row) {
    with_float(q.type, [&](auto t) {
      const auto* query = q.as<decltype(t)>() + offset_of(task, row);
      for (int64_t k = 0; k < size; k += LANES) store(queries[row] + k, load(query + k, size - k) * factor);
    });
    merged[row][total] = 0;
  }

  auto fetch = [bytes = size * int64_t(sizeof(T))](const T* row) __attribute__((always_inline)) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(reinterpret_cast<const char*>(row) + at);
  };

  float* partial = task.partials;
  for (int64_t begin = task.keys.begin, end; begin < task.keys.end; begin = end) {
    end = min(round_up(begin + 1, SEGMENT), task.keys.end);
    const int64_t first = begin - begin % LANES, count = end - first, width = round_up(count, LANES);
    const Rows own = partial ? Rows{std::exchange(partial, partial + rows * stride), stride} : latest;
    const T* order[2 * SEGMENT + AHEAD];  // the rows as they are read: keys, values, and the next keys
    locate(task, {first, first + width}, order);
    for (int64_t i = 0; i < width; ++i) order[width + i] = order[i] + plane;
    locate(task, {end, end + AHEAD}, order + 2 * width);
    for (int64_t position = end; position < min(end + SEGMENT, task.keys.end); position += page_size) {
      const T* key;  // The first read in a page must also find it, so that starts a whole segment early.
      locate(task, {position, position + 1}, &key);
      __builtin_prefetch(key), __builtin_prefetch(key + plane);
    }
    if (begin == task.keys.begin)
      for (int i = 0; i < AHEAD; ++i) fetch(order[i]);

    for (int64_t strip = 0; strip < width; strip += STRIP) {
      const int64_t columns = min(STRIP, width - strip);
      for (int64_t i = 0; i < columns; i += LANES) {
        for (int lane = 0; lane < LANES; ++lane) fetch(order[strip + i + lane + AHEAD]);
        transpose_keys(order + strip + i, size, keys.from(0, i));
      }
      multiply(queries, keys, scores.from(0, strip), rows, columns, size, false);
    }

    for (int64_t row = 0; row < rows; ++row) {
      const Range seen = visible(task.sequence, task.tokens.begin + row / group).within({begin, end});
      float* weights = scores[row];
      if (!seen.size()) {
        std::memset(weights, 0, width * sizeof(float));
        own[row][total] = 0;
        continue;
      }
      for (int64_t i = 0; i < seen.begin - first; ++i) weights[i] = -INFINITE;
      for (int64_t i = seen.end - first; i < width; ++i) weights[i] = -INFINITE;
      Floats tops = splat(-INFINITE), totals{};
      for (int64_t i = 0; i < width; i += LANES) tops = max(load(weights + i), tops);
      const float best = own[row][top] = largest(tops);
      for (int64_t i = 0; i < width; i += LANES) {
        Floats weight = exp(load(weights + i) - best);
        store(weights + i, weight);
        totals += weight;
      }
      own[row][total] = sum(totals);
    }

    for (int64_t strip = 0; strip < count; strip += VALUE_STRIP) {
      const int64_t depth = min(VALUE_STRIP, count - strip), channels = size;
      if (rows <= 2 * TILE_ROWS && size % STRIP == 0) {  // Too few to pay for a widened copy.
        multiply(scores.from(0, strip), Pooled<T>{order + width + strip, 0}, own, rows, size, depth, strip > 0);
        continue;
      }
      for (int64_t i = 0; i < depth; ++i) {
        const T* value = order[width + strip + i];
        fetch(order[width + strip + i + AHEAD]);
        int64_t k = 0;
        for (; k + LANES <= channels; k += LANES) store(values[i] + k, load(value + k));
        if (k < channels) store(values[i] + k, load(value + k, channels - k));
      }
      multiply(scores.from(0, strip), values, own, rows, padded, depth, strip > 0);
    }
    if (!partial) merge(merged, own, rows);
  }
  if (!partial) finish(task, merged);
}

void Attention::merge(Rows softmaxes, Rows others, int64_t rows) const {
  for (int64_t row = 0; row < rows; ++row) {
    float *into = softmaxes[row], *other = others[row];
    if (other[total] == 0) continue;
    if (into[total] == 0) {
      std::memcpy(into, other, stride * sizeof(float));
      continue;
    }
    const float best = into[top] > other[top] ? into[top] : other[top];
    const Floats shares = exp(Floats{into[top] - best, other[top] - best});
    for (int64_t k = 0; k < padded; k += LANES) store(into + k, fma(load(into + k), splat(shares[0]), load(other + k) * shares[1]));
    into[total] = into[total] * shares[0] + other[total] * shares[1];
    into[top] = best;
  }
}

void Attention::finish(const Task& task, Rows softmaxes) const {
  for (int64_t row = 0; row < task.tokens.size() * group; ++row) {
    const float* softmax = softmaxes[row];
    if (softmax[total] == 0) continue;
    const float factor = scale_of(v_scales, task.head) / softmax[total];
    with_float(out.type, [&](auto t) {
      auto* result = out.as<decltype(t)>() + offset_of(task, row);
      for (int64_t k = 0; k < size; k += LANES) store(result + k, load(softmax + k) * factor, size - k);
    });
  }
}

int64_t segments(Range keys) { return keys.size() ? ceil_div(keys.end, SEGMENT) - keys.begin / SEGMENT : 0; }

}  // namespace

KERNEL(paged_attention) {
  const Attention attention(call);
  with_float(attention.out.type, [&](auto t) { std::memset(attention.out.data, 0, attention.out.size() * sizeof t); });
  auto floats_of = [&](const Task& task) { return task.tokens.size() * attention.group * attention.stride; };
  int64_t tasks = 0, work = 0;
  attention.each_task([&](const Task& task) { ++tasks, work += floats_of(task) * segments(task.keys); });

  // A task that would keep the other threads waiting is cut between segments.
  const int64_t share = work / (4 * threads()) + 1, room = threads() > 1 ? min(work, MOST_PARTIALS) : 0;
  static thread_local Scratch task_scratch, partial_scratch;
  Task *parts = task_scratch.get<Task>(2 * tasks + 8 * threads()), *wholes = parts + tasks + 8 * threads();
  float* partials = nullptr;
  int64_t count = 0, cut = 0, used = 0;
  attention.each_task([&](Task task) {
    const int64_t floats = floats_of(task), length = segments(task.keys), pieces = min(ceil_div(floats * length, share), length);
    if (pieces < 2 || used + floats * length > room) return void(parts[count++] = task);
    if (!partials) partials = partial_scratch.get<float>(room);
    task.partials = partials + used, used += floats * length;
    wholes[cut++] = task;
    for (int64_t piece = 0, base = task.keys.begin / SEGMENT; piece < pieces; ++piece) {
      const int64_t from = length * piece / pieces, to = length * (piece + 1) / pieces;
      const Range keys = task.keys.within({(base + from) * SEGMENT, (base + to) * SEGMENT});
      parts[count++] = {task.sequence, task.head, task.tokens, keys, task.partials + from * floats};
    }
  });

  with_stored(attention.pool.type, [&](auto t) {
    parallel_for(count, [&](int64_t part) { attention.attend<decltype(t)>(parts[part]); });
  });
  for_rows(cut, used / max(cut, 1), [&](int64_t whole) {
    const Task& task = wholes[whole];
    const Rows softmaxes{task.partials, attention.stride};
    const int64_t rows = task.tokens.size() * attention.group;
    for (int64_t segment = 1; segment < segments(task.keys); ++segment)
      attention.merge(softmaxes, softmaxes.from(segment * rows, 0), rows);
    attention.finish(task, softmaxes);
  });
}

}  // namespace native
