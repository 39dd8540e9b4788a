// A caller never waits for a worker to arrive, only for tasks that have begun. So where there are more threads than
// cores, a worker that gets no core costs nothing.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#include <atomic>
#include <exception>
#include <utility>

#include "runtime/native/threads.h"

namespace native {
namespace {

constexpr int MOST_THREADS = 256;
constexpr int64_t AWAKE_NANOSECONDS = 2'000'000;  // longer than the host takes between two steps

#ifdef __x86_64__
void relax() { __builtin_ia32_pause(); }
#else
void relax() { asm volatile("yield"); }
#endif

int64_t now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// Whether it came true soon. Any other thread that wants the core gets it meanwhile.
template <class Condition> bool spin_until(Condition holds) {
  for (int64_t deadline = 0;; sched_yield()) {
    for (int turn = 0; turn < 256; ++turn, relax())
      if (holds()) return true;
    if (!deadline) deadline = now() + AWAKE_NANOSECONDS;
    if (now() > deadline) return false;
  }
}

class Pool {
 public:
  // False if another caller has the pool.
  bool run(int size, int64_t count, void (*task)(const void*, int64_t), const void* body) {
    if (taken_.exchange(true, std::memory_order_acquire)) return false;
    if (!size_) start(size);
    task_ = task, body_ = body, mode_ = float_mode();
    for (int i = 0; i < size_; ++i) {
      runs_[i].next.store(count * i / size_, std::memory_order_relaxed);
      runs_[i].end = count * (i + 1) / size_;
    }
    gate_ += JOB | OPEN;
    if (sleepers_) {
      pthread_mutex_lock(&mutex_);
      pthread_mutex_unlock(&mutex_);
      pthread_cond_broadcast(&wake_);
    }
    work(0);
    gate_ -= OPEN;
    const timespec nap{0, 50'000};
    if (!spin_until([&] { return !(gate_ & INSIDE); }))
      while (gate_ & INSIDE) nanosleep(&nap, nullptr);
    std::exception_ptr failure = std::exchange(failure_, nullptr);
    taken_.store(false, std::memory_order_release);
    if (failure) std::rethrow_exception(failure);
    return true;
  }

 private:
  // The gate holds the job's number, whether workers may still join it, and how many are in it.
  static constexpr uint64_t OPEN = 1 << 16, INSIDE = OPEN - 1, JOB = OPEN << 1;

  void start(int size) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);  // Signals are for the interpreter's threads.
    pthread_t thread;
    auto serve = [](void* pool) -> void* { static_cast<Pool*>(pool)->serve(); };
    for (size_ = 1; size_ < size && !pthread_create(&thread, nullptr, serve, this); ++size_) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  [[noreturn]] void serve() {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "native-kernels");
#endif
    const int own = ++started_;
    for (uint64_t seen = 0;;) {
      auto has_news = [&] { return gate_ / JOB != seen; };
      if (!spin_until(has_news)) {
        pthread_mutex_lock(&mutex_);
        for (++sleepers_; !has_news();) pthread_cond_wait(&wake_, &mutex_);
        --sleepers_;
        pthread_mutex_unlock(&mutex_);
      }
      uint64_t gate = gate_;
      while (gate & OPEN && !gate_.compare_exchange_weak(gate, gate + 1)) {}
      seen = gate / JOB;
      if (!(gate & OPEN)) continue;
      if (mode_ != float_mode()) set_float_mode(mode_);
      work(own);
      --gate_;
    }
  }

  void work(int own) {
    try {
      for (int i = 0; i < size_; ++i) {
        Run& run = runs_[(own + i) % size_];
        for (int64_t task; run.next.load(std::memory_order_relaxed) < run.end && (task = run.next++) < run.end;)
          task_(body_, task);
      }
    } catch (...) {
      pthread_mutex_lock(&mutex_);
      failure_ = std::current_exception();
      pthread_mutex_unlock(&mutex_);
    }
  }

  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  } runs_[MOST_THREADS];
  alignas(64) std::atomic<uint64_t> gate_{0};
  void (*task_)(const void*, int64_t);
  const void* body_;
  uint64_t mode_;
  int size_ = 0;
  alignas(64) std::atomic<bool> taken_{false};
  std::atomic<int> started_{0}, sleepers_{0};
  std::exception_ptr failure_;
  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t wake_ = PTHREAD_COND_INITIALIZER;
};

int thread_count = 1;
Pool* pool;  // Never freed, since its threads outlive the process's destructors.

}  // namespace

int threads() { return thread_count; }

void run_tasks(int64_t count, void (*run)(const void*, int64_t), const void* body) {
  if (count > 1 && thread_count > 1 && pool->run(thread_count, count, run, body)) return;
  for (int64_t task = 0; task < count; ++task) run(body, task);
}

// Called once, before any kernel.
extern "C" __attribute__((visibility("default"))) void start_threads(int count) {
  thread_count = count < MOST_THREADS ? count : MOST_THREADS;
  pool = new Pool;
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });  // A child has none of its parent's threads.
}

}  // namespace native
