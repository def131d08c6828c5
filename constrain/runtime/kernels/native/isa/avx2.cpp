// The kernels for AVX2. The target is set after the shared headers, so that none of their code can use it.
#include "kernels.hpp"

#ifdef CONSTRAIN_X86
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx2,fma,f16c")
#endif

namespace constrain::kernels {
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

  static void store(Float16* to, Vector value) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }

  using Integers = __m256i;
  static Integers load_quads(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
  }
  // The product is of unsigned and signed bytes, so the weights' signs move over to the inputs.
  static CONSTRAIN_INLINE Integers dot(Integers sums, int32_t four, Integers quads) {
    const Integers inputs = _mm256_sign_epi8(_mm256_set1_epi32(four), quads);
    const Integers pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(quads), inputs);
    return _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }
  static Vector dot_result(Integers sums, int32_t) { return _mm256_cvtepi32_ps(sums); }
  static Vector byte_of(Integers quads, Index byte) {
    const Integers top = _mm256_sllv_epi32(quads, _mm256_set1_epi32(static_cast<int>(24 - 8 * byte)));
    return _mm256_cvtepi32_ps(_mm256_srai_epi32(top, 24));
  }

  // No instruction looks up 16 floats, so each of a float's four bytes is looked up by itself.
  struct Codebook {
    __m256i planes[4];

    explicit Codebook(const float* code) {
      uint8_t bytes[4][16];
      split_into_planes(code, bytes);
      for (Index i = 0; i < 4; ++i) planes[i] = _mm256_broadcastsi128_si256(halves(bytes[i]));
    }
    CONSTRAIN_INLINE void decode(const uint8_t* line, Index vector, Index half, Vector (&out)[4]) const {
      const __m256i bytes = load_quads(line + 32 * vector);
      const __m256i index =
          _mm256_and_si256(half ? _mm256_srli_epi16(bytes, 4) : bytes, _mm256_set1_epi8(15));
      const __m256i a = _mm256_shuffle_epi8(planes[0], index), b = _mm256_shuffle_epi8(planes[1], index);
      const __m256i c = _mm256_shuffle_epi8(planes[2], index), d = _mm256_shuffle_epi8(planes[3], index);
      const __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpacklo_epi8(c, d);
      const __m256i next_low = _mm256_unpackhi_epi8(a, b), next_high = _mm256_unpackhi_epi8(c, d);
      out[0] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(low, high));
      out[1] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(low, high));
      out[2] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(next_low, next_high));
      out[3] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(next_low, next_high));
    }
  };
};

}  // namespace
}  // namespace constrain::kernels

#include "all.hpp"

#ifdef __clang__
#pragma clang attribute pop
#endif

const constrain::kernels::Kernels constrain::kernels::kAvx2 = kernels_named("avx2");
#endif
