// The kernels in standard C++, one number at a time, for any other processor.
#include "kernels.hpp"

// Unrolling loops over single numbers would only make the build slow.
#undef CONSTRAIN_UNROLL
#define CONSTRAIN_UNROLL

namespace constrain::kernels {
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

  static void store(Float16* to, Vector value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const float magnitude = std::abs(value);
    uint32_t half = std::isnan(value) ? 0x7E00 : 0x7C00;
    if (magnitude < 0x1p-14f) {
      half = static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p24f));
    } else if (magnitude < 65520) {
      half = ((bits & 0x7FFFFFFF) - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    }
    *to = static_cast<Float16>((bits >> 16 & 0x8000) | half);
  }

  using Integers = int32_t;
  static Integers load_quads(const uint8_t* from) {
    return unaligned(reinterpret_cast<const int32_t*>(from));
  }
  static int8_t byte_at(int32_t four, Index byte) { return static_cast<int8_t>(four >> 8 * byte); }
  static Integers dot(Integers sum, int32_t four, Integers quad) {
    for (Index i = 0; i < 4; ++i) sum += byte_at(four, i) * byte_at(quad, i);
    return sum;
  }
  static Vector dot_result(Integers sum, int32_t) { return static_cast<float>(sum); }
  static Vector byte_of(Integers quad, Index byte) { return byte_at(quad, byte); }

  struct Codebook {
    const float* levels;

    explicit Codebook(const float* code) : levels(code) {}
    void decode(const uint8_t* line, Index output, Index half, Vector (&out)[4]) const {
      for (Index i = 0; i < 4; ++i)
        out[i] = levels[line[output / 4 * 16 + 4 * i + output % 4] >> 4 * half & 15];
    }
  };
};

}  // namespace
}  // namespace constrain::kernels

#include "all.hpp"

const constrain::kernels::Kernels constrain::kernels::kPlain = kernels_named("plain");
