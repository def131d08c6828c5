#include "memory.hpp"

#include <new>

// AddressSanitizer watches only what comes from the heap.
#if defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__)
#include <malloc.h>
#include <sys/mman.h>

namespace constrain {

constexpr size_t kWorthMapping = 256 << 10, kWorthTrimming = 4 << 20;

void* allocate_table(size_t bytes) {
  if (bytes < kWorthMapping) return ::operator new(bytes);
  void* table = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (table == MAP_FAILED) throw std::bad_alloc();
  return table;
}

void free_table(void* table, size_t bytes) {
  if (bytes < kWorthMapping) return ::operator delete(table);
  munmap(table, bytes);
}

Trimmer::~Trimmer() {
  if (freed_bytes >= kWorthTrimming) malloc_trim(0);
}

}  // namespace constrain
#else
namespace constrain {

void* allocate_table(size_t bytes) { return ::operator new(bytes); }
void free_table(void* table, size_t) { ::operator delete(table); }
Trimmer::~Trimmer() = default;

}  // namespace constrain
#endif
