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
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx512f,avx512bw,avx512vnni")
#endif

namespace constrain::kernels {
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

  static void store(Float16* to, Vector value) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }

  using Integers = __m512i;
  static Integers load_quads(const void* from) { return _mm512_loadu_si512(from); }
  // VNNI multiplies unsigned and signed bytes, so each weight is raised by 128, which `dot_result` takes
  // back.
  static CONSTRAIN_INLINE Integers dot(Integers sums, int32_t four, Integers quads) {
    return _mm512_dpbusd_epi32(sums, _mm512_xor_si512(quads, _mm512_set1_epi8(-128)),
                               _mm512_set1_epi32(four));
  }
  static Vector dot_result(Integers sums, int32_t input_sum) {
    return _mm512_cvtepi32_ps(_mm512_sub_epi32(sums, _mm512_slli_epi32(_mm512_set1_epi32(input_sum), 7)));
  }
  static Vector byte_of(Integers quads, Index byte) {
    const Integers top = _mm512_sllv_epi32(quads, _mm512_set1_epi32(static_cast<int>(24 - 8 * byte)));
    return _mm512_cvtepi32_ps(_mm512_srai_epi32(top, 24));
  }

  struct Codebook {
    Vector levels;

    explicit Codebook(const float* code) : levels(load(code)) {}
    CONSTRAIN_INLINE void decode(const uint8_t* line, Index, Index half, Vector (&out)[4]) const {
      // This brings each output's four bytes into its own lane. The lookup reads a lane's lowest four bits.
      const __m512i order = _mm512_set4_epi32(0x0F0B0703, 0x0E0A0602, 0x0D090501, 0x0C080400);
      __m512i index = _mm512_shuffle_epi8(load_quads(line), order);
      if (half) index = _mm512_srli_epi32(index, 4);
      out[0] = _mm512_permutexvar_ps(index, levels);
      out[1] = _mm512_permutexvar_ps(_mm512_srli_epi32(index, 8), levels);
      out[2] = _mm512_permutexvar_ps(_mm512_srli_epi32(index, 16), levels);
      out[3] = _mm512_permutexvar_ps(_mm512_srli_epi32(index, 24), levels);
    }
  };
};

}  // namespace
}  // namespace constrain::kernels

#include "all.hpp"

#ifdef __clang__
#pragma clang attribute pop
#endif

const constrain::kernels::Kernels constrain::kernels::kAvx512 = kernels_named("avx512");
#endif
