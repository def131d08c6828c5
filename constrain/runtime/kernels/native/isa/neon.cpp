// The kernels for 64-bit Arm, where every processor has NEON.
#include "kernels.hpp"

#ifdef CONSTRAIN_ARM
#include <arm_neon.h>

namespace constrain::kernels {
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

  static void store(Float16* to, Vector value) {
    vst1_u8(reinterpret_cast<uint8_t*>(to), vreinterpret_u8_f16(vcvt_f16_f32(value)));
  }

  using Integers = int32x4_t;
  static Integers load_quads(const uint8_t* from) { return vreinterpretq_s32_u8(vld1q_u8(from)); }
  static CONSTRAIN_INLINE Integers dot(Integers sums, int32_t four, Integers quads) {
    const int8x16_t inputs = vreinterpretq_s8_s32(vdupq_n_s32(four)), weights = vreinterpretq_s8_s32(quads);
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(sums, weights, inputs);
#else
    const int16x8_t low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
    return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(weights, inputs)));
#endif
  }
  static Vector dot_result(Integers sums, int32_t) { return vcvtq_f32_s32(sums); }
  static Vector byte_of(Integers quads, Index byte) {
    return vcvtq_f32_s32(vshrq_n_s32(vshlq_s32(quads, vdupq_n_s32(static_cast<int32_t>(24 - 8 * byte))), 24));
  }

  // Each of a float's four bytes is looked up by itself.
  struct Codebook {
    uint8x16_t planes[4];

    explicit Codebook(const float* code) {
      uint8_t bytes[4][16];
      split_into_planes(code, bytes);
      for (Index i = 0; i < 4; ++i) planes[i] = vld1q_u8(bytes[i]);
    }
    CONSTRAIN_INLINE void decode(const uint8_t* line, Index vector, Index half, Vector (&out)[4]) const {
      const uint8x16_t bytes = vld1q_u8(line + 16 * vector);
      const uint8x16_t index = half ? vshrq_n_u8(bytes, 4) : vandq_u8(bytes, vdupq_n_u8(15));
      const uint8x16x2_t low = vzipq_u8(vqtbl1q_u8(planes[0], index), vqtbl1q_u8(planes[1], index));
      const uint8x16x2_t high = vzipq_u8(vqtbl1q_u8(planes[2], index), vqtbl1q_u8(planes[3], index));
      for (Index i = 0; i < 2; ++i) {
        const uint16x8x2_t whole =
            vzipq_u16(vreinterpretq_u16_u8(low.val[i]), vreinterpretq_u16_u8(high.val[i]));
        out[2 * i] = vreinterpretq_f32_u16(whole.val[0]),
                out[2 * i + 1] = vreinterpretq_f32_u16(whole.val[1]);
      }
    }
  };
};

}  // namespace
}  // namespace constrain::kernels

#include "all.hpp"

const constrain::kernels::Kernels constrain::kernels::kNeon = kernels_named("neon");
#endif
