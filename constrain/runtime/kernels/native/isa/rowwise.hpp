// What the runtime does to one row at a time, for the including file's `Lanes`.
#pragma once

namespace constrain::kernels {
namespace {

// To the nearest bfloat16, ties to even. NaN stays NaN.
CONSTRAIN_INLINE float to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC00000 : bits + 0x7FFF + (bits >> 16 & 1);
  return std::bit_cast<float>(rounded & 0xFFFF0000);
}

// A 16-bit model keeps its activations in 16 bits, so it overflows and rounds as the stock model does.
void round_row(float* row, Index count, Element element) {
  if (element == Element::kBFloat16) {
    for (Index i = 0; i < count; ++i) row[i] = to_bfloat16(row[i]);
  } else if (element == Element::kFloat16) {
    for (Index i = 0; i < count; i += kLanes) {
      Float16 halves[kLanes];
      Lanes::store(halves, Lanes::load(row + i));
      Lanes::store(row + i, Lanes::load(halves));
    }
  }
}

// The row has been rounded to `element` already.
void narrow_row(const float* row, Index count, Element element, void* out) {
  if (element == Element::kFloat32) {
    std::copy_n(row, count, static_cast<float*>(out));
  } else if (element == Element::kFloat16) {
    for (Index i = 0; i < count; i += kLanes)
      Lanes::store(static_cast<Float16*>(out) + i, Lanes::load(row + i));
  } else {
    for (Index i = 0; i < count; ++i) {
      static_cast<BFloat16*>(out)[i] = static_cast<BFloat16>(std::bit_cast<uint32_t>(row[i]) >> 16);
    }
  }
}

template <typename T>
void read_column(const Matrix& matrix, Index output, float* out) {
  const T* panel = reinterpret_cast<const T*>(matrix.panel(output / kPanel));
  const Index lane = output % kLanes;
  for (Index term = 0; term < matrix.inputs; ++term) {
    float values[kLanes];
    Lanes::store(values, Lanes::load(panel + term * kPanel + output % kPanel - lane));
    out[term] = values[lane];
  }
}

void embed(const Matrix& matrix, Index id, float* out) {
  if (matrix.format == Format::kFloat32) return read_column<float>(matrix, id, out);
  if (matrix.format == Format::kFloat16) return read_column<Float16>(matrix, id, out);
  read_column<BFloat16>(matrix, id, out);
}

// Both activations are x times the sigmoid of something.
void activate(const float* gate, const float* up, Index count, Activation activation, float* out) {
  const auto low = Lanes::all(-kExponentRange), high = Lanes::all(kExponentRange);
  for (Index i = 0; i < count; i += kLanes) {
    const Vector x = Lanes::load(gate + i);
    Vector factor = Lanes::all(-1);
    if (activation == Activation::kGeluTanh) {
      factor = Lanes::fma(Lanes::multiply(x, x), Lanes::all(-0.0713548163f), Lanes::all(-1.5957691216f));
    }
    Vector exponent = Lanes::multiply(x, factor);
    exponent = Lanes::if_less(exponent, low, low, Lanes::if_less(high, exponent, high, exponent));
    const Vector gated = Lanes::divide(x, Lanes::add(exponential(exponent), Lanes::all(1)));
    Lanes::store(out + i, Lanes::multiply(gated, Lanes::load(up + i)));
  }
}

void cap_row(const float* in, Index count, float cap, float* out) {
  for (Index i = 0; i < count; i += kLanes) Lanes::store(out + i, capped(Lanes::load(in + i), cap));
}

// LLM.int8 with the outliers chosen from this row alone. Magnitudes are compared as integers, which the
// compiler vectorizes, and which makes NaN an outlier, so that it reaches the result.
void quantize(const float* row, Index count, float threshold, QuantizedRow& out) {
  constexpr Index kChunk = 64;
  constexpr float kRounder = 0x1.8p23f;
  const auto limit = std::bit_cast<int32_t>(threshold);
  int32_t top = 0, sum = 0, outlier_count = 0;
  for (Index i = 0; i < count; ++i) {
    const int32_t magnitude = std::bit_cast<int32_t>(row[i]) & 0x7FFFFFFF;
    top = std::max(top, magnitude & -int32_t{magnitude < limit});
  }
  const float step = std::max(std::bit_cast<float>(top), 1e-30f) / 127;
  int8_t* __restrict const values = out.values();
  for (Index first = 0; first < count; first += kChunk) {
    const Index end = std::min(count, first + kChunk);
    int32_t all_inside = -1;
    for (Index i = first; i < end; ++i) {
      const auto bits = std::bit_cast<int32_t>(row[i]);
      const int32_t inside = -int32_t{(bits & 0x7FFFFFFF) < limit};
      const float shifted = std::bit_cast<float>(bits & inside) / step + kRounder;
      const int32_t level = std::bit_cast<int32_t>(shifted) - std::bit_cast<int32_t>(kRounder);
      values[i] = static_cast<int8_t>(level);
      sum += level, all_inside &= inside;
    }
    for (Index i = first; i < end && !all_inside; ++i) {
      if (!(std::abs(row[i]) < threshold)) out.outliers(count)[outlier_count++] = static_cast<int32_t>(i);
    }
  }
  out.step = step, out.sum = sum, out.outlier_count = outlier_count;
}

}  // namespace
}  // namespace constrain::kernels
