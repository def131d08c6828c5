// Attention over pages, for the including file's `Lanes`.
//
// A query adds its weighted values in the order of the keys, and takes no term at all for a key that it does
// not see. So the other tokens of a pass leave no trace, even if they are NaN.
#pragma once

namespace constrain::kernels {
namespace {

// A few rows of a task. A row is one head of one token.
template <typename T>
class QueryTile {
 public:
  QueryTile(const AttentionTask& task, Index first_row, Index rows)
      : task_(task), first_row_(first_row), rows_(rows), width_(round_up(task.head_size, kPanel)) {
    queries_ = {task.scratch, width_};
    mixed_ = queries_.from(rows);
    scores_ = {mixed_[rows], AttentionTask::score_step(end(rows - 1))};
    first_page_ = begin(0) / kPanel, end_page_ = divide_up(end(rows - 1), kPanel);
  }

  void run() {
    for (Index row = 0; row < rows_; ++row)
      std::copy_n(head(task_.query, row), task_.head_size, queries_[row]);
    score();
    float totals[AttentionTask::kRows];
    for (Index row = 0; row < rows_; ++row) totals[row] = softmax(row);
    mix();
    for (Index row = 0; row < rows_; ++row) {
      for (Index i = 0; i < task_.head_size; ++i) mixed_[row][i] /= totals[row];
      round_row(mixed_[row], task_.head_size, task_.element);
      std::copy_n(mixed_[row], task_.head_size, head(task_.out, row));
    }
  }

 private:
  static constexpr Index kSize = sizeof(T);

  // The keys that a row sees.
  Index end(Index row) const { return task_.first_position + (first_row_ + row) / task_.group + 1; }
  Index begin(Index row) const { return std::max<Index>(end(row) - task_.window, 0); }
  float* head(Rows all, Index row) const {
    return all[(first_row_ + row) / task_.group] + (first_row_ + row) % task_.group * task_.head_size;
  }
  const uint8_t* keys(Index page) const { return task_.pages[page] + task_.offset; }
  const uint8_t* values(Index page) const { return keys(page) + task_.head_size * kPanel * kSize; }

  void score() {
    for (Index page = first_page_; page < end_page_; page += kMostPanels) {
      PanelTile tile{queries_, scores_.from(0, page * kPanel), task_.head_size, true};
      tile.panel_count = std::min(kMostPanels, end_page_ - page), tile.term_bytes = kPanel * kSize;
      for (Index i = 0; i < tile.panel_count; ++i) {
        const Index next = page + i + kMostPanels;
        tile.panels[i] = keys(page + i);
        tile.ahead[i] = next < end_page_ ? keys(next) : values(first_page_ + i);
      }
      accumulate<T>(tile, rows_);
    }
  }

  // Returns the total of the weights. Key i goes to partial total i modulo kPanel.
  float softmax(Index row) {
    const Index first = begin(row) / kPanel * kPanel, last = round_up(end(row), kPanel);
    float *weights = scores_[row], *mask = scores_[rows_];
    std::fill(mask + first, mask + begin(row), kHidden);
    std::fill(mask + begin(row), mask + end(row), 0.f);
    std::fill(mask + end(row), mask + last, kHidden);
    weigh(weights + first, mask + first, last - first, task_.scoring);
    float partial[kPanel], total = 0;
    for (Index lane = 0; lane < kPanel; lane += kLanes) {
      Vector sum = Lanes::all(0);
      for (Index key = first + lane; key < last; key += kPanel)
        sum = Lanes::add(sum, Lanes::load(weights + key));
      Lanes::store(partial + lane, sum);
    }
    for (const float each : partial) total += each;
    return total;
  }

  // The keys are cut wherever a page ends, or a row begins or ceases to see them.
  void mix() {
    std::fill_n(mixed_.data, rows_ * width_, 0.f);
    Index begins[AttentionTask::kRows], ends[AttentionTask::kRows], top = 0, bottom = 0;
    for (Index row = 0; row < rows_; ++row) begins[row] = begin(row), ends[row] = end(row);
    for (Index key = begins[0], stop; key < ends[rows_ - 1]; key = stop) {
      while (ends[top] <= key) ++top;
      while (bottom < rows_ && begins[bottom] <= key) ++bottom;
      stop = std::min(round_up(key + 1, kPanel), ends[top]);
      if (bottom < rows_) stop = std::min(stop, begins[bottom]);
      add_values(top, bottom - top, key, stop);
    }
  }

  void add_values(Index top, Index rows, Index key, Index stop) {
    const uint8_t* first = values(key / kPanel) + key % kPanel * width_ * kSize;
    const uint8_t* next = values(std::min(key / kPanel + kMostPanels, end_page_ - 1));
    for (Index feature = 0; feature < width_; feature += kMostPanels * kPanel) {
      PanelTile tile{scores_.from(top, key), mixed_.from(top, feature), stop - key, false};
      tile.panel_count = std::min(kMostPanels, (width_ - feature) / kPanel), tile.term_bytes = width_ * kSize;
      for (Index i = 0; i < tile.panel_count; ++i) {
        tile.panels[i] = first + (feature + i * kPanel) * kSize;
        tile.ahead[i] = next + (feature + i * kPanel) * kPanel * kSize;
      }
      accumulate<T>(tile, rows);
    }
  }

  const AttentionTask& task_;
  const Index first_row_, rows_, width_;
  Index first_page_, end_page_;
  Rows queries_, mixed_, scores_;
};

void attend_pages(const AttentionTask& task) {
  static_assert(AttentionTask::kRows == kTileRows);
  const Index all = task.tokens * task.group;
  for (Index row = 0; row < all; row += kTileRows) {
    const Index rows = std::min(kTileRows, all - row);
    if (task.element == Element::kFloat32) {
      QueryTile<float>(task, row, rows).run();
    } else if (task.element == Element::kFloat16) {
      QueryTile<Float16>(task, row, rows).run();
    } else {
      QueryTile<BFloat16>(task, row, rows).run();
    }
  }
}

}  // namespace
}  // namespace constrain::kernels
