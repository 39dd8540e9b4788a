// Reads memory as fast as a thread can, for `bandwidth.py`. It loads a word of each cache line.
#include <cstdint>

// A CPU fetches several streams faster than one, and how many suit it varies.
extern "C" uint64_t read_memory(const uint64_t* data, int64_t words, int64_t streams) {
  const int64_t apart = words / streams;
  uint64_t seen = 0;
  for (int64_t word = 0; word < apart; word += 8) {
    for (const uint64_t* at = data + word; at < data + streams * apart; at += apart) {
      __builtin_prefetch(at + 128);
      seen |= *at;
    }
  }
  return seen;
}
