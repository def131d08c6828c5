// The kernels for AVX2. The target is set after the shared headers, so that none of their code can use it.
#include "kernels.hpp"

#ifdef CONSTRAIN_X86
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx2,fma,f16c")
#endif

namespace constrain::exact {
namespace {

struct Lanes {
  using Vector = __m256;
  static constexpr Index kCount = 8;
  static constexpr Index kPerTileRow = 2;

  static Vector all(float value) { return _mm256_set1_ps(value); }
  static Vector load(const float* from) { return _mm256_loadu_ps(from); }
  static Vector load(const Float16* from) { return _mm256_cvtph_ps(halves(from)); }
  static Vector load(const BFloat16* from) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves(from)), 16));
  }
  static __m128i halves(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
  static void store(float* to, Vector value) { _mm256_storeu_ps(to, value); }
  static CONSTRAIN_INLINE void prefetch(const char* address) { _mm_prefetch(address, _MM_HINT_T1); }

  static Vector add(Vector a, Vector b) { return _mm256_add_ps(a, b); }
  static Vector multiply(Vector a, Vector b) { return _mm256_mul_ps(a, b); }
  static Vector divide(Vector a, Vector b) { return _mm256_div_ps(a, b); }
  static Vector fma(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
  static Vector if_less(Vector a, Vector b, Vector then, Vector otherwise) {
    return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
  }
  static Vector low_bits_as_exponent(Vector a) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a), 23));
  }

  static CONSTRAIN_INLINE void transpose(Vector (&rows)[kCount]) {
    Vector quads[kCount];
    for (Index i = 0; i < kCount; i += 4) {
      const Vector low = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
      const Vector high = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
      const Vector next_low = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
      const Vector next_high = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
      quads[i] = _mm256_shuffle_ps(low, next_low, 0x44);
      quads[i + 1] = _mm256_shuffle_ps(low, next_low, 0xEE);
      quads[i + 2] = _mm256_shuffle_ps(high, next_high, 0x44);
      quads[i + 3] = _mm256_shuffle_ps(high, next_high, 0xEE);
    }
    for (Index i = 0; i < 4; ++i) {
      rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
      rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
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

const constrain::exact::Kernels constrain::exact::kAvx2{"avx2", multiply, weigh, total_weight};
#endif
