// Memory that goes back to the system when a cache is dropped.
//
// glibc keeps for each thread what that thread once used, so a server whose threads take turns to fill the
// caches would seem to leak.
#pragma once

#include <cstddef>
#include <vector>

namespace constrain {

void* allocate_table(size_t bytes);
void free_table(void* table, size_t bytes);

template <class Value>
struct TableAllocator {
  using value_type = Value;

  TableAllocator() = default;
  template <class Other>
  TableAllocator(const TableAllocator<Other>&) {}

  Value* allocate(size_t count) { return static_cast<Value*>(allocate_table(count * sizeof(Value))); }
  void deallocate(Value* table, size_t count) { free_table(table, count * sizeof(Value)); }
  bool operator==(const TableAllocator&) const = default;
};

// A vector that may grow to megabytes.
template <class Value>
using Table = std::vector<Value, TableAllocator<Value>>;

// When destroyed, gives back the many small blocks that have been freed.
struct Trimmer {
  ~Trimmer();
  size_t freed_bytes = 0;
};

}  // namespace constrain
