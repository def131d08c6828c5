// Ids, limits and errors shared by the whole engine.
//
// Nearly everything here is interned: equal values get equal 32-bit ids, so comparing is one instruction and
// a result computed for an id is never computed again.
#pragma once

#include <algorithm>
#include <bit>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>

namespace constrain {

using Id = uint32_t;
using Ids = std::span<const Id>;
using ByteSet = std::bitset<256>;

inline constexpr Id kNone = UINT32_MAX;
inline constexpr uint32_t kUnbounded = UINT32_MAX;

// The fields of `constrain.limits` that the engine enforces.
struct Limits {
  size_t nesting;
  size_t ambiguity;
  size_t search_states;
  size_t grammar_bytes;
};

struct LimitExceeded : std::runtime_error {
  LimitExceeded(const char* limit_name, const char* what) : std::runtime_error(what), name(limit_name) {}
  const char* name;  // Null if the limit cannot be raised.
};

// Long loops ask this, and give up with `Interrupted` when the user has pressed Ctrl-C.
inline bool (*interrupt_is_pending)() = nullptr;
struct Interrupted : std::exception {};

// Lengths saturate just under kUnbounded, which stands for "no such text".
inline uint32_t add_lengths(uint32_t length, uint32_t other, uint32_t times = 1) {
  if (length == kUnbounded || (other == kUnbounded && times > 0)) return kUnbounded;
  const uint64_t sum = length + uint64_t{other} * times;
  return sum < kUnbounded ? static_cast<uint32_t>(sum) : kUnbounded - 1;
}

template <class Container>
uint32_t size32(const Container& container) {
  return static_cast<uint32_t>(container.size());
}

inline void set_bit(uint32_t* words, Id index) { words[index / 32] |= 1u << (index % 32); }
inline void clear_bit(uint32_t* words, Id index) { words[index / 32] &= ~(1u << (index % 32)); }
inline bool test_bit(const uint32_t* words, Id index) { return (words[index / 32] >> (index % 32)) & 1; }

// The first set bit in [from, end), or else `end`.
inline Id next_bit(const uint32_t* words, Id from, Id end) {
  for (; from < end; from += 32 - from % 32) {
    if (const uint32_t rest = words[from / 32] >> (from % 32))
      return std::min(end, from + static_cast<Id>(std::countr_zero(rest)));
  }
  return end;
}

// Calls `visit` with the index of each bit in which the two bitsets differ.
template <class Visit>
void for_each_difference(Ids first, Ids second, Visit visit) {
  for (Id word = 0; word < first.size(); ++word) {
    for (uint32_t bits = first[word] ^ second[word]; bits; bits &= bits - 1)
      visit(32 * word + static_cast<Id>(std::countr_zero(bits)));
  }
}

}  // namespace constrain
