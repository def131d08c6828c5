// Every inner loop, for the `Lanes` that the including file has defined. The order of the includes matters.
#pragma once

// clang-format off
#include "strided/multiply.hpp"
#include "softmax.hpp"
#include "tiles.hpp"
#include "rowwise.hpp"
#include "linear.hpp"
#include "paged_attention.hpp"
// clang-format on

namespace constrain::kernels {
namespace {

constexpr Kernels kernels_named(const char* name) {
  return {name,      multiply,   weigh, total_weight, float_linear, int8_linear, attend_pages,
          round_row, narrow_row, embed, activate,     cap_row,      quantize};
}

}  // namespace
}  // namespace constrain::kernels
