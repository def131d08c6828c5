// The vocabulary, divided so that a state can allow most of its tokens without visiting them.
//
// A slice is the tokens that are made of one class of characters, lower-case letters for instance, after an
// optional lead: a space or a mark that begins many tokens. If a state survives every text of that
// class up to some length, the slice's tokens up to that length are allowed as one bitset. If they all hold a
// kind of byte that the state never takes, they are refused together. Each slice has a trie of its own, so
// that a walk of the remaining tokens reads little memory.
#pragma once

#include "arena.hpp"
#include "trie.hpp"

namespace constrain {

inline constexpr size_t kCharClasses = 7;
// Lengths are in characters. Few tokens are long, so all lengths from this one on count as equal.
inline constexpr uint8_t kAnyLength = 34;

struct Slice {
  Trie trie;
  Id root;                             // The node after the lead.
  Id char_class;                       // kNone for the tokens that fit no class.
  std::vector<uint8_t> longest_under;  // By node: the length of its longest token.
  std::vector<uint32_t> members;       // A bitset of its tokens, if they are many.
  // After the lead: the kinds of byte that each token holds, and those that any does.
  ByteKinds kinds_in_all = kEveryKind, kinds_in_any = 0;
};

class Slices {
 public:
  Slices(const std::vector<std::string>& tokens, const Trie& trie, const ByteSet& alphabet,
         uint32_t mask_words);

  // The indexes [first, second) of the slices that divide the tokens past a node of the vocabulary's trie.
  // The root and the leads have some, and those of the root leave out the tokens with a lead.
  IdPair under(Id node) const { return node < ranges_.size() ? ranges_[node] : IdPair{0, 0}; }
  bool divides(Id node) const { return under(node).first != under(node).second; }
  // Sets the bits of the slice's tokens that are no longer than `length`.
  void allow(const Slice& slice, uint32_t length, uint32_t* mask) const;

  std::vector<Slice> all;
  std::array<uint8_t, kCharClasses> longest_of_class{};

 private:
  void add(const std::vector<std::string>& tokens, std::vector<Suffix> members, bool has_lead, Id char_class);

  std::vector<IdPair> ranges_;
  std::vector<std::vector<uint32_t>> up_to_length_;
};

// How far the texts of a class of characters keep a state alive.
struct Survival {
  uint8_t length = 0;     // All texts up to this length do.
  bool is_exact = false;  // All longer ones die, and the terminal cannot finish within them.
};

// Finds survivals, and remembers them.
class Survivals {
 public:
  Survivals(Arena& arena, const Slices& slices);

  Survival find(Id state, Id char_class);
  size_t bytes() const { return states_.bytes() + known_.capacity() * sizeof(known_[0]) + lists_.bytes(); }

 private:
  // Where the characters of a class lead from one state.
  struct Successors {
    Id list = kNone;  // kNone if one of the characters kills the state.
    bool can_finish = false;
  };
  struct Known {
    std::optional<Survival> survival;
    std::optional<Successors> successors;
  };

  Known& known(Id state, Id char_class) { return memo_slot(known_, states_.intern(state), {})[char_class]; }
  Survival measure(Id state, Id char_class);
  Successors find_successors(Id state, Id char_class);
  bool dies_at_once(Id state, Id char_class);

  Arena& arena_;
  const Slices& slices_;
  std::array<Id, kCharClasses> characters_;
  Interner<Id> states_;
  Table<std::array<Known, kCharClasses>> known_;
  ListInterner lists_;
};

}  // namespace constrain
