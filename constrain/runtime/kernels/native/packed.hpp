// The layouts that the runtime's kernels read: packed weights, quantized rows and pages of keys and values.
#pragma once

#include "numbers.hpp"

namespace constrain::kernels {

// Weights lie in panels of this many outputs, and a page holds this many tokens, so its keys are one panel.
constexpr Index kPanel = 16;
// A 4-bit block never has more inputs than this.
constexpr Index kLargestBlock = 64;

enum class Format { kFloat32, kFloat16, kBFloat16, kInt8, kFourBit };

// A linear layer. `packing.py` describes the order of the bytes in a panel.
struct Matrix {
  Format format;
  Index outputs, inputs;
  const uint8_t* data;
  Index panel_bytes;
  const float* bias;    // May be null.
  const float* scales;  // int8: one for each output. 4-bit: [panel, block, output].
  const float* code;    // 4-bit: the value of each of the 16 levels.
  Index block;          // 4-bit: the inputs that share a scale.
  float threshold;      // int8: the size from which an input is an outlier.

  Index panels() const { return divide_up(outputs, kPanel); }
  const uint8_t* panel(Index index) const { return data + index * panel_bytes; }
};

// Activations. Each row has room up to the next multiple of kPanel.
struct Rows {
  float* data;
  Index step;

  float* operator[](Index row) const { return data + row * step; }
  Rows from(Index row, Index column = 0) const { return {data + row * step + column, step}; }
};

// A row of activations under LLM.int8. It is followed by its int8 values, then by its outliers' indices.
struct alignas(64) QuantizedRow {
  float step;
  int32_t sum, outlier_count;

  static constexpr Index floats_for(Index inputs) { return kPanel + inputs / 4 + inputs; }
  static QuantizedRow& at(float* row) { return *reinterpret_cast<QuantizedRow*>(row); }
  int8_t* values() { return reinterpret_cast<int8_t*>(this + 1); }
  int32_t* outliers(Index inputs) { return reinterpret_cast<int32_t*>(values() + inputs); }
};

// Some panels of a layer, for some rows. Results are rounded to `element`.
struct LinearTask {
  const Matrix& matrix;
  Index first_panel, end_panel;
  Index rows;
  Rows in, quantized, out;
  Element element;
};

// The heads that share one head of keys, for tokens that follow each other in one sequence.
struct AttentionTask {
  Index first_position, tokens, group, head_size;
  Index window;  // How many keys a query sees, its own included.
  Scoring scoring;
  Element element;
  uint8_t* const* pages;
  Index offset;  // Where the head's keys, [feature, token], lie in a page. Its values, [token, feature],
                 // follow.
  Rows query, out;
  float* scratch;

  static constexpr Index kRows = 6;
  // An odd number of cache lines keeps the rows from falling into one set of the cache.
  static constexpr Index score_step(Index length) { return round_up(length, 2 * kPanel) + kPanel; }
  static constexpr Index scratch_floats(Index length, Index head_size) {
    return (kRows + 1) * score_step(length) + 2 * kRows * round_up(head_size, kPanel);
  }
};

constexpr Index head_bytes(Index head_size, Element element) {
  return kPanel * (head_size + round_up(head_size, kPanel)) * size_of(element);
}

// Plane i gets byte i of each of the 16 levels of a 4-bit code.
inline void split_into_planes(const float* code, uint8_t (&planes)[4][16]) {
  for (Index i = 0; i < 64; ++i) planes[i % 4][i / 4] = reinterpret_cast<const uint8_t*>(code)[i];
}

enum class Activation { kSilu, kGeluTanh };

}  // namespace constrain::kernels
