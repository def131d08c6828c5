// The kernels in standard C++, one number at a time, for any other processor.
#include "kernels.hpp"

namespace constrain::exact {
namespace {

struct Lanes {
  using Vector = float;
  static constexpr Index kCount = 1;
  static constexpr Index kPerTileRow = 4;

  static Vector all(float value) { return value; }
  static Vector load(const float* from) { return unaligned(from); }
  static Vector load(const Float16* from) {
    const auto bits = static_cast<uint32_t>(unaligned(from));
    const uint32_t moved = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13;
    const bool is_finite = (bits & 0x7C00) != 0x7C00;
    // Multiplying makes up for the different biases of the exponents, in subnormal numbers too.
    return is_finite ? std::bit_cast<float>(moved) * 0x1p112f : std::bit_cast<float>(moved | 0x7F800000);
  }
  static Vector load(const BFloat16* from) {
    return std::bit_cast<float>(static_cast<uint32_t>(unaligned(from)) << 16);
  }
  static void store(float* to, Vector value) { *to = value; }
  static void prefetch(const char*) {}

  static Vector add(Vector a, Vector b) { return a + b; }
  static Vector multiply(Vector a, Vector b) { return a * b; }
  static Vector divide(Vector a, Vector b) { return a / b; }
  static Vector fma(Vector a, Vector b, Vector c) { return std::fma(a, b, c); }
  static Vector if_less(Vector a, Vector b, Vector then, Vector otherwise) {
    return a < b ? then : otherwise;
  }
  static Vector low_bits_as_exponent(Vector a) {
    return std::bit_cast<float>(std::bit_cast<uint32_t>(a) << 23);
  }

  static void transpose(Vector (&)[kCount]) {}
};

}  // namespace
}  // namespace constrain::exact

#include "multiply.hpp"
#include "softmax.hpp"

const constrain::exact::Kernels constrain::exact::kPlain{"plain", multiply, weigh, total_weight};
