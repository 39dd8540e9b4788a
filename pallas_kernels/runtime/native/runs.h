// A batch as a recurrent kernel sees it: `RaggedBatch` and `Drafts` of batch.py, checked against the pools.
#pragma once

#include "runtime/native/kernel.h"

namespace native {

// One sequence's tokens in this step.
struct Run {
  int64_t start, settled, end;  // Those from `settled` on are drafts.
  int64_t slot, accepted;
  bool resumed;
};

class Runs {
 public:
  // The call's first inputs are the query starts, lengths and slots, then the drafts' counts, accepted and held.
  static constexpr int HELD = 5, INPUTS = 6;

  Runs(const Call& call, int64_t tokens, int64_t slots) : size(call.input(1).dims[0]), most_drafts(call.input(HELD).dims[1]) {
    starts_ = call.input(0).expect(Type::i32, {size + 1}).as<int32_t>();
    for (int at = 1; at < (call.input(HELD) ? 5 : 3); ++at) columns_[at - 1] = call.input(at).expect(Type::i32, {size}).as<int32_t>();
    for (int64_t sequence = 0; sequence < size; ++sequence) {
      const Run run = (*this)[sequence];
      require(0 <= run.start && run.start <= run.end && run.end <= tokens, "a sequence lies outside the step's tokens");
      if (run.start == run.end) continue;
      require(0 <= run.slot && run.slot < slots, "a slot lies outside the state");
      const bool holds = run.start < run.settled && run.settled <= run.end && run.end - run.settled <= most_drafts;
      require(holds && 0 <= run.accepted && run.accepted <= most_drafts, "a sequence has more drafts than a slot holds");
      require((run.settled == run.end && !run.accepted) || run.slot < call.input(HELD).dims[0], "a slot holds no drafts");
    }
  }

  Run operator[](int64_t sequence) const {
    const auto [length, slot, drafts, accepted] = columns_;
    const int64_t start = starts_[sequence], end = starts_[sequence + 1];
    return {start, end - (drafts ? drafts[sequence] : 0), end, slot[sequence], accepted ? accepted[sequence] : 0, length[sequence] > end - start};
  }

  // Later operations compute with the rows of padding tokens too, so those must not be left as they were found.
  void clear_padding(const Array& out) const {
    const int64_t row = out.size() / out.dims[0], live = starts_[size] * row;
    with_float(out.type, [&](auto t) { std::memset(out.as<decltype(t)>() + live, 0, (out.size() - live) * sizeof t); });
  }

  const int64_t size, most_drafts;

 private:
  const int32_t *starts_, *columns_[4] = {};
};

}  // namespace native
