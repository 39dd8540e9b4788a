// The threads that kernels share. They stay awake from one kernel of a step to the next, and sleep when none comes.
#pragma once

#include <cstdint>

namespace native {

// XLA's threads flush denormals to zero. A worker must compute as its caller does.
#ifdef __x86_64__
constexpr uint64_t FLUSH_TO_ZERO = 0x8040;  // results and operands
inline uint64_t float_mode() { return __builtin_ia32_stmxcsr() & ~0x3Fu; }
inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#else
constexpr uint64_t FLUSH_TO_ZERO = 1 << 24;
inline uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }
#endif

int threads();  // with the caller's
void run_tasks(int64_t count, void (*run)(const void* body, int64_t task), const void* body);

// Runs `body(task)` for each task. A thread takes a run of neighbours in order, and then helps with the others' runs.
// No result may depend on which thread takes what: while another device has the threads, the caller does it all.
template <class Body> void parallel_for(int64_t count, const Body& body) {
  run_tasks(count, [](const void* body, int64_t task) { (*static_cast<const Body*>(body))(task); }, &body);
}

}  // namespace native
