// The kernels for 64-bit Arm, where every processor has NEON.
#include "kernels.hpp"

#ifdef CONSTRAIN_ARM
#include <arm_neon.h>

namespace constrain::exact {
namespace {

struct Lanes {
  using Vector = float32x4_t;
  static constexpr Index kCount = 4;
  static constexpr Index kPerTileRow = 4;

  static Vector all(float value) { return vdupq_n_f32(value); }
  static Vector load(const float* from) {
    return vreinterpretq_f32_u8(vld1q_u8(reinterpret_cast<const uint8_t*>(from)));
  }
  static Vector load(const Float16* from) { return vcvt_f32_f16(vreinterpret_f16_u16(halves(from))); }
  static Vector load(const BFloat16* from) { return vreinterpretq_f32_u32(vshll_n_u16(halves(from), 16)); }
  static uint16x4_t halves(const void* from) {
    return vreinterpret_u16_u8(vld1_u8(static_cast<const uint8_t*>(from)));
  }
  static void store(float* to, Vector value) { vst1q_f32(to, value); }
  static CONSTRAIN_INLINE void prefetch([[maybe_unused]] const char* address) {
#ifdef __GNUC__
    __builtin_prefetch(address, 0, 2);
#endif
  }

  static Vector add(Vector a, Vector b) { return vaddq_f32(a, b); }
  static Vector multiply(Vector a, Vector b) { return vmulq_f32(a, b); }
  static Vector divide(Vector a, Vector b) { return vdivq_f32(a, b); }
  static Vector fma(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }
  static Vector if_less(Vector a, Vector b, Vector then, Vector otherwise) {
    return vbslq_f32(vcltq_f32(a, b), then, otherwise);
  }
  static Vector low_bits_as_exponent(Vector a) {
    return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a), 23));
  }

  static CONSTRAIN_INLINE void transpose(Vector (&rows)[kCount]) {
    const Vector low = vzip1q_f32(rows[0], rows[2]), high = vzip2q_f32(rows[0], rows[2]);
    const Vector odd_low = vzip1q_f32(rows[1], rows[3]), odd_high = vzip2q_f32(rows[1], rows[3]);
    rows[0] = vzip1q_f32(low, odd_low);
    rows[1] = vzip2q_f32(low, odd_low);
    rows[2] = vzip1q_f32(high, odd_high);
    rows[3] = vzip2q_f32(high, odd_high);
  }
};

}  // namespace
}  // namespace constrain::exact

#include "multiply.hpp"
#include "softmax.hpp"

const constrain::exact::Kernels constrain::exact::kNeon{"neon", multiply, weigh, total_weight};
#endif
