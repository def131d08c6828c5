// Finds the instruction sets that this processor has and its operating system supports.
#include "kernels.hpp"

#ifdef CONSTRAIN_X86
#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#endif

namespace constrain::kernels {

#ifdef CONSTRAIN_X86
namespace {

struct Registers {
  uint32_t eax, ebx, ecx, edx;
};

#ifdef _MSC_VER
Registers identify(int leaf) {
  int found[4];
  __cpuidex(found, leaf, 0);
  return std::bit_cast<Registers>(found);
}
uint32_t saved_registers() { return static_cast<uint32_t>(_xgetbv(0)); }
#else
Registers identify(int leaf) {
  Registers found;
  __cpuid_count(leaf, 0, found.eax, found.ebx, found.ecx, found.edx);
  return found;
}
uint32_t saved_registers() {
  uint32_t low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

bool has(uint32_t word, uint32_t bits) { return (word & bits) == bits; }

}  // namespace

std::vector<const Kernels*> usable_kernels() {
  constexpr uint32_t kFma = 1 << 12, kSavesRegisters = 1 << 27, kAvx = 1 << 28, kF16c = 1 << 29;
  constexpr uint32_t kAvx2Bit = 1 << 5, kAvx512FAndBw = 1 << 16 | 1 << 30, kVnni = 1 << 11,
                     kYmmRegisters = 0x06, kZmmRegisters = 0xE6;
  if (identify(0).eax < 7 || !has(identify(1).ecx, kFma | kSavesRegisters | kAvx | kF16c)) return {&kPlain};
  const uint32_t features = identify(7).ebx, saved = saved_registers();
  if (!has(features, kAvx2Bit) || !has(saved, kYmmRegisters)) return {&kPlain};
  if (!has(features, kAvx512FAndBw) || !has(saved, kZmmRegisters)) return {&kAvx2, &kPlain};
  if (has(identify(7).ecx, kVnni)) return {&kAvx512, &kAvx2, &kPlain};
  static const Kernels without_vnni = [] {
    Kernels kernels = kAvx512;
    kernels.int8_linear = kAvx2.int8_linear;
    return kernels;
  }();
  return {&without_vnni, &kAvx2, &kPlain};
}
#elif defined(CONSTRAIN_ARM)
std::vector<const Kernels*> usable_kernels() { return {&kNeon, &kPlain}; }
#else
std::vector<const Kernels*> usable_kernels() { return {&kPlain}; }
#endif

}  // namespace constrain::kernels
