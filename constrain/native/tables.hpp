// The hash tables behind interning. They only grow, so an id or a span stays valid for the table's life.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

#include "common.hpp"
#include "memory.hpp"

namespace constrain {

inline uint32_t hash_words(const void* data, size_t count) {
  uint64_t hash = count;
  for (size_t i = 0; i < count; ++i) {
    uint32_t word;
    std::memcpy(&word, static_cast<const char*>(data) + 4 * i, 4);
    hash = (hash + word) * 0x9E3779B97F4A7C15ull;
    hash ^= hash >> 29;
  }
  return static_cast<uint32_t>(hash >> 32);
}

// Open addressing from a hash to an id; the caller keeps the values and compares them.
class HashIndex {
 public:
  // The id of the value that `equals` accepts, or else `fresh`, which is then recorded.
  template <class Equals>
  Id find_or_add(uint32_t hash, Id fresh, Equals equals) {
    if (2 * (used_ + 1) > slots_.size()) grow();
    const size_t wrap = slots_.size() - 1;
    for (size_t at = hash & wrap;; at = (at + 1) & wrap) {
      Slot& slot = slots_[at];
      if (slot.id == kNone) {
        slot = {hash, fresh};
        ++used_;
        return fresh;
      }
      if (slot.hash == hash && equals(slot.id)) return slot.id;
    }
  }

  void clear() {
    if (used_ == 0) return;
    // One large use must not make every later clear slow.
    slots_.assign(slots_.size() > 16 * used_ ? std::max(slots_.size() / 4, kFirstSize) : slots_.size(),
                  Slot{});
    used_ = 0;
  }

  size_t bytes() const { return slots_.capacity() * sizeof(Slot); }

 private:
  struct Slot {
    uint32_t hash = 0;
    Id id = kNone;
  };
  static constexpr size_t kFirstSize = 64;

  void grow() {
    Table<Slot> larger(std::max(2 * slots_.size(), kFirstSize));
    const size_t wrap = larger.size() - 1;
    for (const Slot& slot : slots_) {
      if (slot.id == kNone) continue;
      size_t at = slot.hash & wrap;
      while (larger[at].id != kNone) at = (at + 1) & wrap;
      larger[at] = slot;
    }
    slots_.swap(larger);
  }

  Table<Slot> slots_;
  size_t used_ = 0;
};

// Interns small structs of 32-bit words. Ids count up from 0.
template <class Value>
class Interner {
  static_assert(std::has_unique_object_representations_v<Value> && sizeof(Value) % 4 == 0);

 public:
  Id intern(const Value& value) { return insert(value).first; }

  // The id, and whether the value is new.
  std::pair<Id, bool> insert(const Value& value) {
    const Id fresh = size32(values_);
    const Id id = index_.find_or_add(hash_words(&value, sizeof(Value) / 4), fresh, [&](Id known) {
      return std::memcmp(&values_[known], &value, sizeof(Value)) == 0;
    });
    if (id == fresh) values_.push_back(value);
    return {id, id == fresh};
  }

  // By value, since interning more may move the storage.
  Value operator[](Id id) const { return values_[id]; }
  size_t size() const { return values_.size(); }
  size_t bytes() const { return values_.capacity() * sizeof(Value) + index_.bytes(); }

  void clear() {
    values_.clear();
    index_.clear();
  }

 private:
  Table<Value> values_;
  HashIndex index_;
};

struct IdPair {
  Id first, second;
  auto operator<=>(const IdPair&) const = default;
};

// Storage for runs of values that never move.
template <class Value>
class Pool {
 public:
  std::span<const Value> store(std::span<const Value> run) {
    if (run.empty()) return {};
    if (blocks_.empty() || run.size() > blocks_.back().capacity() - blocks_.back().size()) {
      Table<Value> block;
      block.reserve(std::max(run.size(), std::clamp<size_t>(allocated_, 256, 1 << 18)));
      allocated_ += blocks_.emplace_back(std::move(block)).capacity();
    }
    Table<Value>& block = blocks_.back();
    return {&*block.insert(block.end(), run.begin(), run.end()), run.size()};
  }

  size_t bytes() const { return allocated_ * sizeof(Value); }

 private:
  std::vector<Table<Value>> blocks_;
  size_t allocated_ = 0;
};

// Interns lists of words. Ids count up from 0.
class ListInterner {
 public:
  Id intern(Ids list) {
    const Id fresh = size32(lists_);
    const Id id = index_.find_or_add(hash_words(list.data(), list.size()), fresh,
                                     [&](Id known) { return std::ranges::equal(lists_[known], list); });
    if (id == fresh) lists_.push_back(pool_.store(list));
    return id;
  }

  Ids operator[](Id id) const { return lists_[id]; }
  size_t size() const { return lists_.size(); }
  size_t bytes() const { return pool_.bytes() + lists_.capacity() * sizeof(Ids) + index_.bytes(); }

 private:
  Pool<Id> pool_;
  Table<Ids> lists_;
  HashIndex index_;
};

// The slot for `id` in a memo that runs beside an interner; new slots hold `unset`.
template <class Memo>
auto& memo_slot(Memo& memo, Id id, const typename Memo::value_type& unset) {
  if (id >= memo.size()) memo.resize(size_t{id} + 1, unset);
  return memo[id];
}

template <class Value>
void sort_unique(std::vector<Value>& values) {
  if (values.size() < 2) return;
  std::sort(values.begin(), values.end());
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

// Calls `visit` with each run of neighbours that have the same key.
template <class Value, class Key, class Visit>
void for_each_run(const std::vector<Value>& values, Key key, Visit visit) {
  for (size_t begin = 0, end; begin < values.size(); begin = end) {
    for (end = begin + 1; end < values.size() && key(values[end]) == key(values[begin]);) ++end;
    visit(std::span<const Value>(values.data() + begin, end - begin));
  }
}

}  // namespace constrain
