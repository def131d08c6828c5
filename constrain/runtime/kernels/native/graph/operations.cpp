// The operations that a graph can record.
#include <stdexcept>

#include "graph.hpp"

namespace constrain::kernels {
namespace {

void check(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// A few features are often far larger than the rest, hence float64. Feature i goes to total i modulo 8.
double mean_square(const float* row, Index width) {
  constexpr Index kTotals = 8;
  double totals[kTotals] = {}, total = 0;
  const Index whole = width / kTotals * kTotals;
  for (Index first = 0; first < whole; first += kTotals) {
    for (Index i = 0; i < kTotals; ++i) totals[i] += double{row[first + i]} * row[first + i];
  }
  for (Index i = whole; i < width; ++i) total += double{row[i]} * row[i];
  for (const double each : totals) total += each;
  return total / static_cast<double>(width);
}

// Decoding gives each thread one stretch of the weights to stream. With many rows a task has few enough
// panels that its results stay in the cache.
Index linear_task_count(Index rows, Index panels, Index threads) {
  constexpr Index kPanelsATask = 16;
  if (rows == 0) return 0;
  return rows <= kStreamedRows ? threads : round_up(divide_up(panels, kPanelsATask), threads);
}

template <typename T>
void store_head(const T* key, const T* value, Index head_size, Index slot, uint8_t* head) {
  T* const keys = reinterpret_cast<T*>(head);
  for (Index i = 0; i < head_size; ++i) keys[i * kPanel + slot] = key[i];
  std::copy_n(value, head_size, keys + head_size * kPanel + slot * round_up(head_size, kPanel));
}

void copy_head(const PageCopy& copy, Index offset, Index head_size, Index size) {
  for (Index i = 0; i < head_size; ++i, offset += kPanel * size) {
    std::copy_n(copy.source + offset, copy.count * size, copy.target + offset);
  }
  std::copy_n(copy.source + offset, copy.count * round_up(head_size, kPanel) * size, copy.target + offset);
}

}  // namespace

void Graph::require_alike(Value left, Value right) const {
  check(width(left) == width(right) && info(left).only_wanted == info(right).only_wanted,
        "the two values must have one shape");
}

Value Graph::by_row(const std::vector<Value>& inputs, Value out, bool rounds,
                    std::function<void(const Pass&, Index, float*)> function) {
  constexpr Index kRowsATask = 8;
  const ValueInfo shape = info(out);
  record(inputs, {[=](const Pass& pass) { return divide_up(pass.rows(shape.only_wanted), kRowsATask); },
                  [=, this](const Pass& pass, Index task, Index) {
                    const Index end = std::min(pass.rows(shape.only_wanted), (task + 1) * kRowsATask);
                    for (Index row = task * kRowsATask; row < end; ++row) {
                      function(pass, row, pass[out][row]);
                      if (rounds) kernels_.round_row(pass[out][row], shape.width, element_);
                    }
                  }});
  return out;
}

Value Graph::embed(const Matrix& table, float scale) {
  check(table.format < Format::kInt8 && !id_count_, "there must be one table of embeddings, of floats");
  id_count_ = table.outputs;
  return by_row({}, new_value(table.inputs, false), true, [=, this](const Pass& pass, Index row, float* out) {
    kernels_.embed(table, pass.batch.ids[static_cast<size_t>(row)], out);
    for (Index i = 0; i < table.inputs; ++i) out[i] *= scale;
  });
}

// A weight that is shorter than the row normalizes each stretch of its length, as for the heads of a query.
Value Graph::rms_norm(Value x, std::span<const float> weight, float epsilon) {
  const Index all = width(x), count = std::ssize(weight);
  check(count > 0 && all % count == 0, "a norm's weight must divide its row");
  return by_row({x}, like(x), true, [=](const Pass& pass, Index row, float* out) {
    for (Index first = 0; first < all; first += count) {
      const float* in = pass[x][row] + first;
      const auto factor = static_cast<float>(1 / std::sqrt(mean_square(in, count) + epsilon));
      for (Index i = 0; i < count; ++i) out[first + i] = in[i] * factor * weight.data()[i];
    }
  });
}

std::vector<Value> Graph::linear(Value x, std::vector<Matrix> matrices) {
  const ValueInfo shape = info(x);
  Index panels = 0;
  Value quantized = x;
  float threshold = 0;
  for (const Matrix& matrix : matrices) {
    check(matrix.inputs == shape.width, "a matrix must have an input for each feature");
    panels += matrix.panels();
    if (matrix.format == Format::kInt8 && quantized == x) {
      threshold = matrix.threshold;
      quantized = new_value(QuantizedRow::floats_for(shape.width), shape.only_wanted);
      by_row({x}, quantized, false, [=, this](const Pass& pass, Index row, float* out) {
        kernels_.quantize(pass[x][row], shape.width, threshold, QuantizedRow::at(out));
      });
    }
    check(matrix.format != Format::kInt8 || matrix.threshold == threshold, "the thresholds must be equal");
  }
  std::vector<Value> outs;
  for (const Matrix& matrix : matrices) outs.push_back(new_value(matrix.outputs, shape.only_wanted));
  const auto count = [=](const Pass& pass) {
    return linear_task_count(pass.rows(shape.only_wanted), panels, pass.threads);
  };
  // The panels of all the matrices are counted through, and cut at multiples of four, the widest tile.
  const auto run = [=, this](const Pass& pass, Index task, Index) {
    const Index groups = divide_up(panels, 4), tasks = count(pass);
    Index first = groups * task / tasks * 4, end = groups * (task + 1) / tasks * 4;
    for (size_t i = 0; i < matrices.size(); ++i) {
      const Matrix& matrix = matrices[i];
      const LinearTask part{matrix,
                            std::max<Index>(first, 0),
                            std::min(end, matrix.panels()),
                            pass.rows(shape.only_wanted),
                            pass[x],
                            pass[quantized],
                            pass[outs[i]],
                            element_};
      if (part.first_panel < part.end_panel) {
        (matrix.format == Format::kInt8 ? kernels_.int8_linear : kernels_.float_linear)(part);
      }
      first -= matrix.panels(), end -= matrix.panels();
    }
  };
  record({x, quantized}, {count, run});
  return outs;
}

// A row holds the cosines, then the sines. The angle is a float32 product, as in transformers.
Value Graph::angles(std::span<const float> frequencies, float scale) {
  check(2 * std::ssize(frequencies) == head_size_, "there must be a frequency for each pair of features");
  return by_row({}, new_value(head_size_, false), true, [=](const Pass& pass, Index row, float* out) {
    const auto position = static_cast<float>(pass.batch.positions[static_cast<size_t>(row)]);
    for (size_t i = 0; i < frequencies.size(); ++i) {
      const double angle = position * frequencies[i];
      out[i] = static_cast<float>(std::cos(angle)) * scale;
      out[frequencies.size() + i] = static_cast<float>(std::sin(angle)) * scale;
    }
  });
}

Value Graph::rotate(Value x, Value angles) {
  const Index all = width(x), half = head_size_ / 2;
  check(all % head_size_ == 0 && width(angles) == head_size_ && !info(angles).only_wanted,
        "only whole heads can be rotated");
  return by_row({x, angles}, like(x), true, [=](const Pass& pass, Index row, float* out) {
    const float *in = pass[x][row], *cos = pass[angles][row], *sin = cos + half;
    for (Index head = 0; head < all; head += 2 * half) {
      for (Index i = 0; i < half; ++i) out[head + i] = in[head + i] * cos[i] - in[head + half + i] * sin[i];
      for (Index i = 0; i < half; ++i)
        out[head + half + i] = in[head + half + i] * cos[i] + in[head + i] * sin[i];
    }
  });
}

void Graph::store_keys(Value key, Value value, Index layer) {
  constexpr Index kTokensATask = 8;
  const auto count = [this](const Pass& pass) {
    return std::min(key_heads_, divide_up(pass.rows(false), kTokensATask));
  };
  const auto run = [=, this](const Pass& pass, Index task, Index thread) {
    const Batch& batch = pass.batch;
    for (Index head = task; head < key_heads_; head += count(pass)) {
      const Index offset = (layer * key_heads_ + head) * head_bytes(head_size_, element_);
      for (size_t token = 0; token < batch.ids.size(); ++token) {
        const Index position = batch.positions[token], row = static_cast<Index>(token);
        uint8_t* const to =
            batch.pages[static_cast<size_t>(batch.tables[token] + position / kPanel)] + offset;
        const float *keys = pass[key][row] + head * head_size_,
                    *values = pass[value][row] + head * head_size_;
        if (element_ == Element::kFloat32) {
          store_head(keys, values, head_size_, position % kPanel, to);
          continue;
        }
        // Both 16-bit types are stored as their bits.
        auto* const narrow = reinterpret_cast<Float16*>(pass.scratch[thread]);
        Float16* const narrow_values = narrow + round_up(head_size_, kPanel);
        kernels_.narrow_row(keys, head_size_, element_, narrow);
        kernels_.narrow_row(values, head_size_, element_, narrow_values);
        store_head(narrow, narrow_values, head_size_, position % kPanel, to);
      }
      for (const PageCopy& copy : batch.copies) copy_head(copy, offset, head_size_, size_of(element_));
    }
  };
  record({key, value}, {count, run});
}

Value Graph::attend(Value query, Value key, Value value, AttentionShape shape) {
  require_alike(key, value);
  check(width(key) == key_heads_ * head_size_ && width(query) % width(key) == 0 && !info(key).only_wanted &&
            !info(query).only_wanted && 0 <= shape.layer && shape.layer < layers_ && shape.window > 0,
        "the queries, keys and values must fit the pages");
  store_keys(key, value, shape.layer);
  const Value out = like(query);
  const Index group = width(query) / width(key);
  // The runs of one head are neighbours, so that the keys of a shared prefix stay in the cache.
  const auto count = [this](const Pass& pass) { return key_heads_ * (std::ssize(pass.runs) - 1); };
  const auto run = [=, this](const Pass& pass, Index task, Index thread) {
    const Index runs = std::ssize(pass.runs) - 1, head = task / runs, column = head * group * head_size_;
    const Index* const tokens = pass.runs.data() + task % runs;
    const auto first = static_cast<size_t>(tokens[0]);
    kernels_.attend_pages({
        .first_position = pass.batch.positions[first],
        .tokens = tokens[1] - tokens[0],
        .group = group,
        .head_size = head_size_,
        .window = shape.window,
        .scoring = shape.scoring,
        .element = element_,
        .pages = pass.batch.pages.data() + pass.batch.tables[first],
        .offset = (shape.layer * key_heads_ + head) * head_bytes(head_size_, element_),
        .query = pass[query].from(tokens[0], column),
        .out = pass[out].from(tokens[0], column),
        .scratch = pass.scratch[thread],
    });
  };
  record({query}, {count, run});
  return out;
}

Value Graph::activate(Value gate, Value up, Activation activation) {
  require_alike(gate, up);
  const Index count = width(gate);
  return by_row({gate, up}, like(gate), true, [=, this](const Pass& pass, Index row, float* out) {
    kernels_.activate(pass[gate][row], pass[up][row], count, activation, out);
  });
}

Value Graph::add(Value left, Value right) {
  require_alike(left, right);
  const Index count = width(left);
  return by_row({left, right}, like(left), true, [=](const Pass& pass, Index row, float* out) {
    std::transform(pass[left][row], pass[left][row] + count, pass[right][row], out, std::plus());
  });
}

Value Graph::soft_cap(Value x, float cap) {
  const Index count = width(x);
  return by_row({x}, like(x), true, [=, this](const Pass& pass, Index row, float* out) {
    kernels_.cap_row(pass[x][row], count, cap, out);
  });
}

Value Graph::take_wanted(Value x) {
  check(!info(x).only_wanted, "the wanted rows have been taken already");
  const Index count = width(x);
  return by_row({x}, new_value(count, true), false, [=](const Pass& pass, Index row, float* out) {
    std::copy_n(pass[x][pass.batch.wanted[static_cast<size_t>(row)]], count, out);
  });
}

}  // namespace constrain::kernels
