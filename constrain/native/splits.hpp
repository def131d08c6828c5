// How one automaton state divides the tokens of a trie. This is the cache that masks are made from.
//
// A split knows nothing of the grammar around its terminal, so all grammars share it. The tokens that finish
// the terminal part-way leave suffixes, which the next terminal splits in turn. Few suffixes are merged into
// a small trie of their own; where many leave at one node, as after a space, the subtree is used in place.
#pragma once

#include <deque>
#include <memory>

#include "slices.hpp"

namespace constrain {

struct Split {
  // The tokens that the terminal takes whole: a bitset if they are many, and else a list.
  const uint32_t* dense = nullptr;
  Ids sparse;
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

  Splits(Arena& arena, const Vocabulary& vocabulary, WholeSlices& whole_slices, WalkCounts& counts);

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
    Id node, previous;
    uint32_t depth;
    uint32_t leaving = 0;
  };
  // The suffixes [begin, end) die in the terminal, so they go on from `finish` and from each one before it.
  struct Departure {
    uint32_t begin, end;
    Id finish;
  };

  const Trie& trie_at(Id index) const { return index == 0 ? vocabulary_.trie : suffix_tries_[index - 1]; }
  void open(Id trie, Id node, void (Trie::*how)(Id));
  Split compute(Id subtree, Id state);
  std::optional<Slices::Shortcut> find_shortcut(Id subtree, Id state);
  void walk_whole_tokens(Id state);
  void walk(Id node, Id state, uint32_t depth, Id finish);
  void visit(Id node, Id state, uint32_t depth, Id finish);
  void leave(uint32_t begin, uint32_t end, Id finish);
  Ids find_exits();
  Id merge_suffixes();

  Arena& arena_;
  const Vocabulary& vocabulary_;
  WholeSlices& whole_slices_;
  WalkCounts& counts_;

  Interner<IdPair> keys_;
  Table<std::optional<Split>> splits_;
  Pool pool_;
  Interner<Subtree> subtrees_;
  ListInterner suffix_lists_;
  std::deque<Trie> suffix_tries_;
  size_t trie_bytes_ = 0;
  std::vector<std::pair<Id, std::unique_ptr<Slices>>> slices_;

  // The walk in progress.
  Id walked_index_ = 0;
  const Trie* walked_ = nullptr;
  std::optional<Slices::Shortcut> shortcut_;
  std::vector<Finish> finishes_;
  std::vector<Departure> departures_;
  std::vector<Suffix> leaving_;
  std::vector<Id> dense_, inside_, ending_, exits_, words_;
};

}  // namespace constrain
