// A shortcut for states that most tokens survive, such as the inside of a string or of a name.
//
// A slice is the tokens made of one class of characters, lower-case letters for instance. If a state survives
// every text of that class up to some length, then the slice's tokens up to that length are allowed as one
// ready bitset, and the walk skips each subtree that holds nothing else.
#pragma once

#include <optional>

#include "arena.hpp"
#include "trie.hpp"

namespace constrain {

class Slices {
 public:
  struct Shortcut {
    const uint32_t* allowed;
    const uint8_t* longest_below;  // By node; a subtree is covered if this is at most `length`.
    uint8_t length;
    Id pattern;
  };

  // A smaller subtree is walked faster than it is sliced.
  static constexpr size_t kFewestTokens = 8192;

  // For the tokens that run past one of the `roots`, none of which may lie under another.
  Slices(Arena& arena, const Vocabulary& vocabulary, const Trie& trie, std::vector<Id> roots);

  // Otherwise each slice is built when a state first fits it.
  void build_all();
  // The shortcut that covers the most tokens, if any is worth taking.
  std::optional<Shortcut> find(Id state);
  size_t bytes() const { return bytes_; }

 private:
  struct Slice {
    Id pattern = Arena::kNothing;
    std::vector<uint8_t> longest_below;
    std::vector<std::vector<uint32_t>> up_to_length;
    std::vector<uint32_t> count_up_to_length;
  };

  uint8_t safe_length(Id state, Id pattern);
  void build(Slice& slice);
  uint8_t summarise(Slice& slice, Id node, Id state, uint32_t depth);

  Arena& arena_;
  const Vocabulary& vocabulary_;
  const Trie& trie_;
  std::vector<Id> roots_;
  std::vector<Slice> slices_;
  size_t bytes_ = 0;
};

// The slices of a whole vocabulary. Those after the first byte serve a state such as the start of
// `[._]?[a-z]+`, which no one class of characters fits: many tokens are a mark and then a word.
struct WholeSlices {
  WholeSlices(Arena& arena, const Vocabulary& vocabulary);

  Slices from_start, after_first_byte;
  // For each first byte that `after_first_byte` covers, the tokens that begin with it.
  std::array<std::vector<uint32_t>, 256> beginning_with;
};

}  // namespace constrain
