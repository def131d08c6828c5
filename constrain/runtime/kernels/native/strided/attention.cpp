// Attention. A query's weights and weighted values are added in the order of the keys, and a hidden key adds
// an exact zero. So padding, later tokens and the other queries of a call leave no trace.
#include "tasks.hpp"

namespace constrain::kernels {
namespace {

struct Span {
  Index first, end;
};

// A task is a block of rows. A row is a query in one of the heads that share a head of keys.
class Block {
 public:
  Block(const Kernels& kernels, const Attention& attention, Index height)
      : kernels_(kernels), all_(attention), height_(height), group_(attention.heads / attention.key_heads) {}

  Index count() const { return all_.batch * all_.key_heads * divide_up(all_.queries * group_, height_); }

  void operator()(Index task) {
    // Late queries see the most keys, so they go first.
    const Index heads = all_.batch * all_.key_heads;
    batch_ = task % heads / all_.key_heads;
    key_head_ = task % all_.key_heads;
    first_row_ = (count() - 1 - task) / heads * height_;
    rows_ = std::min(height_, all_.queries * group_ - first_row_);
    find_keys();
    score();
    weigh();
    mix();
  }

 private:
  Index query(Index row) const { return (first_row_ + row) / group_; }
  Index head(Index row) const { return key_head_ * group_ + (first_row_ + row) % group_; }
  Index features() const { return all_.keys.first.terms; }
  Index key_count() const { return keys_.end - keys_.first; }
  const float* mask(Index row) const { return all_.mask.at(batch_, head(row), query(row)); }
  bool masked_like_previous(Index row) const {
    return row > 0 && (all_.mask.data ? mask(row) == mask(row - 1) : query(row) == query(row - 1));
  }

  static float* sized(std::vector<float>& scratch, Index size) {
    scratch.resize(std::max(scratch.size(), static_cast<size_t>(size)));
    return scratch.data();
  }

  // From the first key that a row sees to the last.
  Span seen_by(Index row) const {
    Span seen{0, all_.keys.first.sums};
    if (!all_.mask.data) return {0, all_.causal ? std::min(seen.end, query(row) + 1) : seen.end};
    const float* biases = mask(row);
    while (seen.end > 0 && biases[seen.end - 1] == kHidden) --seen.end;
    while (seen.first < seen.end && biases[seen.first] == kHidden) ++seen.first;
    return seen;
  }

  void find_keys() {
    keys_ = {all_.keys.first.sums, 0};
    for (Index row = 0; row < rows_; ++row) {
      if (masked_like_previous(row)) continue;
      const Span seen = seen_by(row);
      if (seen.end > 0) keys_ = {std::min(keys_.first, seen.first), std::max(keys_.end, seen.end)};
    }
    if (keys_.end == 0) keys_ = {0, 1};
    // An odd number of cache lines keeps the rows from falling into one set of the cache.
    step_ = round_up(key_count(), 2 * kWidestVector) + kWidestVector;
  }

  void score() {
    float* queries = sized(features_, rows_ * features());
    for (Index row = 0; row < rows_; ++row) {
      std::copy_n(all_.query.at(batch_, head(row), query(row)), features(), queries + row * features());
    }
    const Factors keys = all_.keys.at(batch_, key_head_).part(keys_.first, key_count());
    kernels_.multiply({queries, features(), keys, sized(weights_, rows_ * step_), step_, rows_});
  }

  void weigh() {
    const Index padded = round_up(key_count(), kWidestVector);
    float* biases = sized(biases_, padded);
    for (Index row = 0; row < rows_; ++row) {
      if (!masked_like_previous(row)) {
        float* end = all_.mask.data ? std::copy_n(mask(row) + keys_.first, key_count(), biases)
                                    : std::fill_n(biases, seen_by(row).end, 0.f);
        std::fill(end, biases + padded, kHidden);
      }
      kernels_.weigh(weights_.data() + row * step_, biases, padded, all_.scoring);
    }
  }

  // Several rows at a time, since each addition to a total has to wait for the one before.
  const float* add_weights() {
    constexpr Index kAtOnce = 6;
    float* totals = sized(totals_, round_up(rows_, kAtOnce));
    for (Index first = 0; first < rows_; first += kAtOnce) {
      const float* weights[kAtOnce];
      float sums[kAtOnce] = {};
      for (Index i = 0; i < kAtOnce; ++i)
        weights[i] = weights_.data() + std::min(first + i, rows_ - 1) * step_;
      for (Index key = 0; key < key_count(); ++key) {
        for (Index i = 0; i < kAtOnce; ++i) sums[i] += weights[i][key];
      }
      std::copy_n(sums, kAtOnce, totals + first);
    }
    return totals;
  }

  void mix() {
    const Index width = features();
    const Factors values = all_.values.at(batch_, key_head_).part(keys_.first, key_count()).transposed();
    kernels_.multiply({weights_.data(), step_, values, features_.data(), width, rows_});
    const float* totals = add_weights();
    for (Index row = 0; row < rows_; ++row) {
      const float* mixed = features_.data() + row * width;
      float* out = all_.out.at(batch_, head(row), query(row));
      // Padding sees no key at all. Adding zero drops the sign of a zero, which a hidden key could flip.
      const float total = totals[row] == 0 ? 1 : totals[row];
      for (Index i = 0; i < width; ++i) out[i] = mixed[i] / total + 0.f;
    }
  }

  const Kernels& kernels_;
  const Attention& all_;
  const Index height_, group_;
  Index batch_ = 0, key_head_ = 0, first_row_ = 0, rows_ = 0, step_ = 0;
  Span keys_{};
  std::vector<float> features_, weights_, biases_, totals_;
};

}  // namespace

void attend(const Executor& executor, const Attention& attention) {
  constexpr Index kTallestBlock = 96;
  const Index heads = attention.batch * attention.key_heads;
  const Index rows = attention.queries * attention.heads / attention.key_heads;
  const Factors& keys = attention.keys.first;
  const Index threads =
      std::min(executor.threads, task_count(executor, heads * rows * keys.sums * keys.terms));
  // Blocks of one head each read all its keys, so there are no more of them than the threads need.
  const Index height = std::min(kTallestBlock, divide_up(rows, divide_up(threads, heads)));
  const Block block(*executor.kernels, attention, height);
  run_tasks({executor.kernels, executor.parallel_for, threads}, block.count(), block);
}

}  // namespace constrain::kernels
