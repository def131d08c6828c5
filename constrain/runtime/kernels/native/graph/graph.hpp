// A forward pass, recorded once as a list of operations and then run with no Python in between.
//
// Each operation is cut into tasks whose results do not depend on the cut, or on the thread that takes them.
#pragma once

#include <functional>
#include <span>

#include "kernels.hpp"

namespace constrain::kernels {

// The number of an operation's result.
using Value = int;

// The first `count` tokens of one page go to another, in each layer after its new keys are stored.
struct PageCopy {
  uint8_t *source, *target;
  Index count;
};

// The tokens of one pass. They may belong to many sequences.
struct Batch {
  std::span<const int64_t> ids, positions;
  std::span<const int64_t> tables;  // Where each token's sequence begins in `pages`.
  std::vector<uint8_t*> pages;
  std::vector<PageCopy> copies;
  std::span<const int64_t> wanted;  // The tokens whose logits are needed.
};

// One run of a graph.
struct Pass {
  const Batch& batch;
  Index threads;
  std::vector<Rows> values = {};
  // Where the batch is cut into short runs of tokens that follow each other in one sequence.
  std::vector<Index> runs = {};
  Rows scratch = {};  // A row for each thread.

  Rows operator[](Value value) const { return values[static_cast<size_t>(value)]; }
  Index rows(bool only_wanted) const { return std::ssize(only_wanted ? batch.wanted : batch.ids); }
};

struct AttentionShape {
  Index layer, window;
  Scoring scoring;
};

class Graph {
 public:
  Graph(Executor executor, Element element, Index layers, Index key_heads, Index head_size);

  // The arrays that these are given must outlive the graph.
  Value embed(const Matrix& table, float scale);
  Value rms_norm(Value x, std::span<const float> weight, float epsilon);
  std::vector<Value> linear(Value x, std::vector<Matrix> matrices);
  Value angles(std::span<const float> frequencies, float scale);
  Value rotate(Value x, Value angles);
  Value attend(Value query, Value key, Value value, AttentionShape shape);
  Value activate(Value gate, Value up, Activation activation);
  Value add(Value left, Value right);
  Value soft_cap(Value x, float cap);
  Value take_wanted(Value x);

  // The last value goes to `out`.
  void run(const Batch& batch, Rows out, Index threads);

  Index width(Value value) const { return info(value).width; }
  Index result_width() const { return values_.at(values_.size() - 1).width; }
  Index result_rows(const Batch& batch) const { return Pass{batch, 1}.rows(values_.back().only_wanted); }
  Index page_bytes() const { return layers_ * key_heads_ * head_bytes(head_size_, element_); }
  Index id_count() const { return id_count_; }

 private:
  struct ValueInfo {
    Index width;
    bool only_wanted;
    size_t first_use, last_use;
  };
  struct Operation {
    std::function<Index(const Pass&)> task_count;
    std::function<void(const Pass&, Index task, Index thread)> run;
  };

  const ValueInfo& info(Value value) const { return values_.at(static_cast<size_t>(value)); }
  // The result of the operation that is recorded next.
  Value new_value(Index width, bool only_wanted);
  void record(const std::vector<Value>& inputs, Operation operation);
  // Records an operation that computes each row of `out` by itself, and rounds it if `rounds`.
  Value by_row(const std::vector<Value>& inputs, Value out, bool rounds,
               std::function<void(const Pass&, Index row, float* out)> function);
  Value like(Value x) { return new_value(info(x).width, info(x).only_wanted); }
  void require_alike(Value left, Value right) const;
  void store_keys(Value key, Value value, Index layer);
  void lay_out(Pass& pass);

  const Kernels& kernels_;
  const ParallelFor parallel_for_;
  const Element element_;
  const Index layers_, key_heads_, head_size_;
  Index id_count_ = 0;
  std::vector<ValueInfo> values_;
  std::vector<Operation> operations_;
  std::vector<float> memory_;
};

}  // namespace constrain::kernels
