// How one automaton state divides the tokens of a trie. This is the cache that masks are made from.
//
// A split knows nothing of the grammar around its terminal, so all grammars share it. The tokens that finish
// the terminal part-way leave suffixes, which the next terminal splits in turn. Few suffixes are merged into
// a small trie of their own; where many leave at one node, as after a space, the subtree is used in place.
#pragma once

#include <deque>
#include <memory>

#include "vocabulary.hpp"

namespace constrain {

struct Split {
  // The tokens that the terminal takes whole: those of a bitset, which may be absent, and those of a list.
  Ids bitset, list;
  // More such tokens: those that end just as one of the terminal's literals does.
  Ids ending;
  // The subtrees that hold what is left of the tokens that run past an end of the terminal.
  Ids exits;
};

struct WalkCounts {
  uint64_t walks = 0, dense_walks = 0, nodes_visited = 0;
};

// What is left of the tokens that run past `root`, which lies `depth` bytes into its trie.
struct Subtree {
  Id trie, root;
  uint32_t depth;
};

class Splits {
 public:
  static constexpr Id kWholeTokens = 0;

  Splits(Arena& arena, const Vocabulary& vocabulary, WalkCounts& counts);

  Split get(Id subtree, Id state);
  // With the whole subtree opened.
  const Trie& trie_of(Id subtree);
  Id root_of(Id subtree) const { return subtrees_[subtree].root; }
  std::span<const Suffix> past(Id subtree) const {
    return trie_at(subtrees_[subtree].trie).past(root_of(subtree));
  }
  size_t bytes() const;

 private:
  // A node at which the terminal can finish, and how many tokens below it the terminal cannot take whole.
  struct Finish {
    Subtree subtree;
    Id previous;
    uint32_t leaving = 0;
  };
  // These suffixes die in the terminal, so they go on from `finish` and from each one before it.
  struct Departure {
    std::span<const Suffix> suffixes;
    Id finish;
  };

  // Trie 0 is the vocabulary's. Those of its slices come next, and then the tries of suffixes.
  const Trie& trie_at(Id index) const { return *tries_[index]; }
  bool holds_suffixes(Id trie) const { return trie > vocabulary_.slices.all.size(); }
  void open(Id trie, Id node, void (Trie::*how)(Id));
  Split compute(Id subtree, Id state);
  Ids bitset_of_covered();
  void enter_trie(Id trie);
  void walk(Id node, Id state, uint32_t depth, Id finish);
  void walk_slices(Id node, Id state, uint32_t depth, Id finish);
  void visit(Id node, Id state, uint32_t depth, Id finish);
  void leave(uint32_t begin, uint32_t end, Id finish);
  Ids find_exits();
  Id merge_suffixes();

  Arena& arena_;
  const Vocabulary& vocabulary_;
  WalkCounts& counts_;
  Survivals survivals_;

  Interner<IdPair> keys_;
  Table<std::optional<Split>> splits_;
  Pool<Id> pool_;
  Interner<Subtree> subtrees_;
  ListInterner suffix_lists_;
  std::vector<const Trie*> tries_;
  std::deque<Trie> suffix_tries_;
  size_t trie_bytes_ = 0;
  // Many states cover the same slices, and share the bitset of those.
  ListInterner coverings_;
  std::vector<Ids> covering_bitsets_;

  // The walk in progress.
  Id walked_index_ = 0;
  const Trie* walked_ = nullptr;
  std::vector<Id> covered_;  // Pairs of a slice, and the length up to which its tokens are allowed unseen.
  const uint8_t* longest_under_ = nullptr;  // Set within a slice that is covered in part.

  std::vector<Finish> finishes_;
  std::vector<Departure> departures_;
  std::vector<Suffix> leaving_;
  std::vector<Id> bitset_, inside_, ending_, exits_, words_;
};

}  // namespace constrain
