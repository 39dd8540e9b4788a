// Drives the native kernels' threads with no XLA. Prints the name of each property that holds.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <ctime>
#include <new>
#include <thread>
#include <vector>

#include "runtime/native/threads.h"

extern "C" void start_threads(int count);
using native::parallel_for;

bool runs_each_task_once(int jobs) {
  for (int job = 0; job < jobs; ++job) {
    std::vector<int> runs(job % 37);
    parallel_for(runs.size(), [&](int64_t task) { parallel_for(2, [&](int64_t half) { __sync_fetch_and_add(&runs[task], 1 + half); }); });
    for (int count : runs)
      if (count != 3) return false;
  }
  return true;
}

// Runs `body` on all three threads, since each task waits for the others.
template <class Body> void on_every_thread(Body body) {
  std::atomic<int> arrived{0};
  parallel_for(3, [&](int64_t task) {
    for (++arrived; arrived < 3;) usleep(100);
    body(task);
  });
}

int main() {
  start_threads(3);
  std::atomic<int> right{0};
  std::vector<std::thread> callers;
  for (int i = 0; i < 3; ++i) callers.emplace_back([&] { right += runs_each_task_once(3000); });
  for (std::thread& caller : callers) caller.join();
  if (right == 3) std::puts("shared");

  try {
    on_every_thread([](int64_t task) { if (task == 2) throw std::bad_alloc(); });
  } catch (const std::bad_alloc&) {
    std::puts("rethrows");
  }

  usleep(100'000);
  std::clock_t before = std::clock();
  usleep(300'000);
  if (std::clock() - before < CLOCKS_PER_SEC / 100) std::puts("sleeps");
  on_every_thread([](int64_t) {});
  std::puts("wakes");

  int status = 1;
  if (!fork()) alarm(30), on_every_thread([](int64_t) {}), _exit(0);
  wait(&status);
  if (!status) std::puts("forks");
}
