// Shares numbered tasks among torch's threads. Which thread takes a task has no effect on its result.
#pragma once

#include <atomic>
#include <cfenv>
#include <new>

#include "kernels.hpp"

namespace constrain::kernels {

// `torch.set_flush_denormal` reaches only the thread that calls it, so the tasks do not heed it.
class StandardArithmetic {
 public:
  StandardArithmetic() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardArithmetic() { std::fesetenv(&before_); }
  StandardArithmetic(const StandardArithmetic&) = delete;

 private:
  std::fenv_t before_;
};

// How many tasks to cut `work` multiplications into: a few a thread, since cores differ, but no tiny ones.
inline Index task_count(const Executor& executor, Index work) {
  constexpr Index kPerThread = 4, kLeastWork = 1 << 15;
  return executor.threads == 1 ? 1 : std::clamp<Index>(work / kLeastWork, 1, executor.threads * kPerThread);
}

// Each thread works on its own copy of `task`, which may thus hold scratch space.
template <typename Task>
void run_tasks(const Executor& executor, Index count, const Task& task) {
  struct Shared {
    const Task& task;
    Index count;
    std::atomic<Index> next = 0;
  } shared{task, count};
  const auto work = [](int64_t, int64_t, void* context) {
    Shared& queue = *static_cast<Shared*>(context);
    const StandardArithmetic arithmetic;
    Task own = queue.task;
    for (Index index = queue.next++; index < queue.count; index = queue.next++) own(index);
  };
  const Index threads = std::min(executor.threads, count);
  if (threads <= 1) return work(0, 0, &shared);
  // A task can fail only for lack of memory.
  if (executor.parallel_for(0, threads, 1, work, &shared) != 0) throw std::bad_alloc();
}

}  // namespace constrain::kernels
