// The number types and small helpers that all kernels share.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <vector>

#if defined(__x86_64__) || defined(_M_X64)
#define CONSTRAIN_X86
#elif defined(__aarch64__) || defined(_M_ARM64)
#define CONSTRAIN_ARM
#endif

#ifdef _MSC_VER
#define CONSTRAIN_INLINE __forceinline
#define CONSTRAIN_UNROLL
#else
#define CONSTRAIN_INLINE inline __attribute__((always_inline))
// Without it, GCC passes an array of vectors through the stack.
#define CONSTRAIN_UNROLL _Pragma("GCC unroll 24")
#endif

namespace constrain::kernels {

using Index = std::ptrdiff_t;

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};
enum class Element { kFloat32, kFloat16, kBFloat16 };

constexpr float kHidden = -std::numeric_limits<float>::infinity();
constexpr Index kWidestVector = 16;

constexpr Index divide_up(Index count, Index step) { return (count + step - 1) / step; }
constexpr Index round_up(Index count, Index step) { return divide_up(count, step) * step; }

// Weights may be mapped from a file, at any address.
template <typename T>
T unaligned(const T* from) {
  T value;
  std::memcpy(&value, static_cast<const void*>(from), sizeof(T));
  return value;
}

constexpr Index size_of(Element element) { return element == Element::kFloat32 ? 4 : 2; }

// The address may lie outside the array, which is harmless to a prefetch but not to pointer arithmetic.
inline const uint8_t* moved(const void* base, Index bytes) {
  return reinterpret_cast<const uint8_t*>(reinterpret_cast<uintptr_t>(base) + static_cast<uintptr_t>(bytes));
}

struct Scoring {
  float scale;
  float cap;  // Zero for none.
};

}  // namespace constrain::kernels
