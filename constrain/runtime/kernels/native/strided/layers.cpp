// Linear layers and the means that norms take, cut into tasks.
#include "tasks.hpp"

namespace constrain::kernels {

void linear(const Executor& executor, const Product& product) {
  constexpr Index kLeastRows = 48;
  const Index rows = product.rows, sums = product.factors.sums;
  const Index wanted = task_count(executor, rows * sums * product.factors.terms);
  // Tasks that share rows read each weight once, so rows are divided only when the sums run out.
  const Index least_sums = rows <= kStreamedRows && product.factors.term_step == 1 ? 16 : 64;
  const Index width = round_up(divide_up(sums, wanted), least_sums), columns = divide_up(sums, width);
  const Index height = round_up(divide_up(rows, std::max<Index>(wanted / columns, 1)), kLeastRows);
  run_tasks(executor, columns * divide_up(rows, height), [&](Index task) {
    const Index row = task / columns * height, sum = task % columns * width;
    executor.kernels->multiply(
        product.part(row, std::min(height, rows - row), sum, std::min(width, sums - sum)));
  });
}

namespace {

// A few features are often far larger than the rest, hence float64. Feature i goes to total i modulo 8.
float mean(const float* row, Index width) {
  constexpr Index kTotals = 8;
  double totals[kTotals] = {}, total = 0;
  const Index whole = width / kTotals * kTotals;
  for (Index first = 0; first < whole; first += kTotals) {
    for (Index i = 0; i < kTotals; ++i) totals[i] += row[first + i];
  }
  for (Index i = whole; i < width; ++i) totals[i - whole] += row[i];
  for (const double each : totals) total += each;
  return static_cast<float>(total / static_cast<double>(width));
}

}  // namespace

void row_means(const Executor& executor, const float* in, Index rows, Index width, float* out) {
  const Index height = divide_up(rows, task_count(executor, rows * width));
  run_tasks(executor, divide_up(rows, height), [&](Index task) {
    for (Index row = task * height; row < std::min(rows, (task + 1) * height); ++row) {
      out[row] = mean(in + row * width, width);
    }
  });
}

}  // namespace constrain::kernels
