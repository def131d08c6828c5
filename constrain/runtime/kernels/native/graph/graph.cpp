// Gives a graph's values their memory, and shares its tasks among the threads.
#include "graph.hpp"

#include <thread>

#include "tasks.hpp"

namespace constrain::kernels {
namespace {

constexpr Index kLongestRun = 24;

// The progress of one operation.
struct Queue {
  Index count = 0;
  alignas(64) std::atomic<Index> next = 0;
  std::atomic<Index> done = 0;

  // Threads wait for tasks, never for each other, so it does not matter how many of them torch starts.
  void wait() const {
    constexpr Index kSpins = 1 << 14;
    for (Index spin = 0; done.load(std::memory_order_acquire) < count; ++spin) {
      if (spin > kSpins) std::this_thread::yield();
    }
  }
};

std::vector<Index> find_runs(const Batch& batch) {
  std::vector<Index> runs{0};
  for (size_t i = 1; i < batch.ids.size(); ++i) {
    const bool follows =
        batch.tables[i] == batch.tables[i - 1] && batch.positions[i] == batch.positions[i - 1] + 1;
    if (!follows || static_cast<Index>(i) - runs.back() == kLongestRun) runs.push_back(static_cast<Index>(i));
  }
  runs.push_back(std::ssize(batch.ids));
  return runs;
}

}  // namespace

Graph::Graph(Executor executor, Element element, Index layers, Index key_heads, Index head_size)
    : kernels_(*executor.kernels),
      parallel_for_(executor.parallel_for),
      element_(element),
      layers_(layers),
      key_heads_(key_heads),
      head_size_(head_size) {}

Value Graph::new_value(Index width, bool only_wanted) {
  values_.push_back({width, only_wanted, operations_.size(), operations_.size()});
  return static_cast<Value>(values_.size() - 1);
}

void Graph::record(const std::vector<Value>& inputs, Operation operation) {
  for (const Value input : inputs) values_.at(static_cast<size_t>(input)).last_use = operations_.size();
  operations_.push_back(std::move(operation));
}

// A value takes over the place of an earlier one of its size that is no longer needed.
void Graph::lay_out(Pass& pass) {
  struct Place {
    Index offset, size;
    size_t last_use;
  };
  std::vector<Place> places;
  std::vector<Index> offsets;
  Index total = 0;
  for (const ValueInfo& value : std::span(values_).first(values_.size() - 1)) {
    const Index step = AttentionTask::score_step(value.width), size = step * pass.rows(value.only_wanted);
    auto place = std::find_if(places.begin(), places.end(), [&](const Place& each) {
      return each.size == size && each.last_use < value.first_use;
    });
    if (place == places.end()) place = places.insert(place, {total, size, 0}), total += size;
    place->last_use = value.last_use;
    offsets.push_back(place->offset);
    pass.values.push_back({nullptr, step});
  }
  const Index length = *std::max_element(pass.batch.positions.begin(), pass.batch.positions.end()) + 1;
  const Index scratch = AttentionTask::scratch_floats(length, head_size_);
  const auto needed = static_cast<size_t>(total + pass.threads * scratch + kPanel);
  if (memory_.size() < needed) {
    // The old memory goes first, so that the two are never held together.
    memory_ = std::vector<float>();
    memory_.resize(needed);
  }
  const auto misalignment =
      static_cast<Index>(reinterpret_cast<uintptr_t>(memory_.data()) / sizeof(float) % kPanel);
  float* const start = memory_.data() + kPanel - misalignment;
  for (size_t i = 0; i < offsets.size(); ++i) pass.values[i].data = start + offsets[i];
  pass.scratch = {start + total, scratch};
}

void Graph::run(const Batch& batch, Rows out, Index threads) {
  Pass pass{batch, threads};
  lay_out(pass);
  pass.values.push_back(out);
  pass.runs = find_runs(batch);
  std::vector<Queue> queues(operations_.size());
  for (size_t i = 0; i < queues.size(); ++i) queues[i].count = operations_[i].task_count(pass);
  // Each task here is one thread's walk through all the operations.
  run_tasks({&kernels_, parallel_for_, threads}, threads, [&](Index thread) {
    for (size_t i = 0; i < queues.size(); ++i) {
      Queue& queue = queues[i];
      for (Index task = queue.next++; task < queue.count; task = queue.next++) {
        operations_[i].run(pass, task, thread);
        queue.done.fetch_add(1, std::memory_order_release);
      }
      queue.wait();
    }
  });
}

}  // namespace constrain::kernels
