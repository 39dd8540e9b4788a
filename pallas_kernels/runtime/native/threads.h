// The threads that kernels share. They stay awake from one kernel of a step to the next, and sleep when none comes.
#pragma once

#include <cstdint>

namespace native {

int threads();  // with the caller's
void run_tasks(int64_t count, void (*run)(const void* body, int64_t task), const void* body);

// Runs `body(task)` for each task. A thread takes a run of neighbours in order, and then helps with the others' runs.
// No result may depend on which thread takes what: while another device has the threads, the caller does it all.
template <class Body> void parallel_for(int64_t count, const Body& body) {
  run_tasks(count, [](const void* body, int64_t task) { (*static_cast<const Body*>(body))(task); }, &body);
}

}  // namespace native
