// The kernels for AVX-512. The target is set after the shared headers, so that none of their code can use it.
#include "kernels.hpp"

#ifdef CONSTRAIN_X86
#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 warns of the undefined vectors in its own intrinsics.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx512f")
#endif

namespace constrain::exact {
namespace {

struct Lanes {
  using Vector = __m512;
  static constexpr Index kCount = 16;
  static constexpr Index kPerTileRow = 4;

  static Vector all(float value) { return _mm512_set1_ps(value); }
  static Vector load(const float* from) { return _mm512_loadu_ps(from); }
  static Vector load(const Float16* from) { return _mm512_cvtph_ps(halves(from)); }
  static Vector load(const BFloat16* from) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves(from)), 16));
  }
  static __m256i halves(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
  static void store(float* to, Vector value) { _mm512_storeu_ps(to, value); }
  static CONSTRAIN_INLINE void prefetch(const char* address) { _mm_prefetch(address, _MM_HINT_T1); }

  static Vector add(Vector a, Vector b) { return _mm512_add_ps(a, b); }
  static Vector multiply(Vector a, Vector b) { return _mm512_mul_ps(a, b); }
  static Vector divide(Vector a, Vector b) { return _mm512_div_ps(a, b); }
  static Vector fma(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
  static Vector if_less(Vector a, Vector b, Vector then, Vector otherwise) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), otherwise, then);
  }
  static Vector low_bits_as_exponent(Vector a) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), 23));
  }

  static CONSTRAIN_INLINE void transpose(Vector (&rows)[kCount]) {
    Vector quads[kCount];
    for (Index i = 0; i < kCount; i += 4) {
      const Vector low = _mm512_unpacklo_ps(rows[i], rows[i + 1]);
      const Vector high = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
      const Vector next_low = _mm512_unpacklo_ps(rows[i + 2], rows[i + 3]);
      const Vector next_high = _mm512_unpackhi_ps(rows[i + 2], rows[i + 3]);
      quads[i] = _mm512_shuffle_ps(low, next_low, 0x44);
      quads[i + 1] = _mm512_shuffle_ps(low, next_low, 0xEE);
      quads[i + 2] = _mm512_shuffle_ps(high, next_high, 0x44);
      quads[i + 3] = _mm512_shuffle_ps(high, next_high, 0xEE);
    }
    for (Index i = 0; i < 4; ++i) {
      const Vector even = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0x88);
      const Vector odd = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0xDD);
      const Vector next_even = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0x88);
      const Vector next_odd = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0xDD);
      rows[i] = _mm512_shuffle_f32x4(even, next_even, 0x88);
      rows[i + 4] = _mm512_shuffle_f32x4(odd, next_odd, 0x88);
      rows[i + 8] = _mm512_shuffle_f32x4(even, next_even, 0xDD);
      rows[i + 12] = _mm512_shuffle_f32x4(odd, next_odd, 0xDD);
    }
  }
};

}  // namespace
}  // namespace constrain::exact

#include "multiply.hpp"
#include "softmax.hpp"

#ifdef __clang__
#pragma clang attribute pop
#endif

const constrain::exact::Kernels constrain::exact::kAvx512{"avx512", multiply, weigh, total_weight};
#endif
