// Which member of an object, or item of a unique array, may come next. Written as plain grammar rules, "these
// keys in any order" would take exponential space; here it is a pair of bitsets.
//
// Invariant: a member is offered only if the list can still be closed after it.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "key_tree.hpp"

namespace constrain {

struct Member {
  Id key;    // A pattern.
  Id value;  // A part.
  bool required;
  std::vector<Id> needs;
};

// How far a list has got, as words so that it can be interned: the count, the pattern of the keys that
// are named or already used, the members that are still open, and those that are owed.
using Progress = std::vector<Id>;

// The bytes of the owed members. From one progress to the next, only the members that differ are measured.
struct OwedLength {
  std::vector<uint32_t> members;
  uint64_t bytes = 0;
};

class Members {
 public:
  // The first `named_count` members have a literal key and appear at most once.
  Members(std::vector<Member> all, uint32_t named_count, Id opener_part, Id separator_part, bool ordered,
          uint32_t low, uint32_t high);

  // Empty if no list can be made of the members whose values have a length.
  Progress start(Arena& arena, const std::vector<uint32_t>& lengths) const;
  bool is_named(Id member) const { return member < named_count_; }
  bool is_empty(Ids progress) const { return progress[kCount] == 0; }
  bool can_close(Ids progress) const;
  // Calls `found` with each member that may come next and its key, until that returns false.
  void for_each_next(Arena& arena, Ids progress, const std::function<bool(Id member, Id key)>& found,
                     bool skip_named = false) const;
  // The same, but only with the first owed member where that is sure to begin a shortest ending.
  void for_each_nearest(Arena& arena, Ids progress,
                        const std::function<bool(Id member, Id key)>& found) const;
  // The named keys that may come next as one pattern, if they are so many that this is quicker; else kNone.
  Id union_of_next_keys(Arena& arena, Ids progress) const;
  const KeyTree& tree() const { return *tree_; }
  Progress after(Ids progress, Id member) const;
  Progress with_key_taken(Arena& arena, Ids progress, std::string_view key) const;
  // A lower bound on the bytes that are still needed.
  uint32_t shortest_rest(Arena& arena, Ids progress, const std::vector<uint32_t>& lengths,
                         OwedLength& known) const;

  std::vector<Member> members;
  Id opener, separator;

 private:
  static constexpr size_t kCount = 0, kTakenKeys = 1, kBitsets = 2;

  const uint32_t* open(Ids progress) const { return progress.data() + kBitsets; }
  const uint32_t* owed(Ids progress) const { return progress.data() + kBitsets + words_; }
  uint32_t count_bits(const uint32_t* bits) const;
  bool counts_can_be_met(Ids progress) const;
  Id end_of_candidates(Ids progress) const;
  bool is_restricted() const { return low_ > 1 || high_ != kUnbounded || (ordered_ && has_needs_); }
  bool may_come(Ids progress, Id member) const;
  void close_needs();

  uint32_t named_count_;
  bool ordered_;
  uint32_t low_, high_;
  size_t words_;
  bool has_needs_ = false;
  mutable std::unique_ptr<KeyTree> tree_;
  mutable bool tree_is_usable_ = false;
};

}  // namespace constrain
