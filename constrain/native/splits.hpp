// How one automaton state divides the tokens of a trie. This is the cache that masks are made from.
//
// A split knows nothing of the grammar around its terminal, so all grammars share it. The tokens that finish the
// terminal part-way leave a smaller trie of suffixes, which the next terminal splits in turn.
#pragma once

#include <deque>

#include "slices.hpp"

namespace constrain {

struct Split {
  const uint32_t* dense = nullptr;  // The tokens that leave the terminal unfinished: a bitset if they are many,
  Ids sparse;                       // and else a list.
  Ids ending;                       // The tokens whose last byte is the last that the terminal can take.
  Id exits = kNone;                 // The trie of what is left of the tokens that run past an end of the terminal.
};

struct WalkCounts {
  uint64_t walks = 0, dense_walks = 0, nodes_visited = 0;
};

class Splits {
 public:
  static constexpr Id kWholeTokens = 0;

  Splits(Arena& arena, const Vocabulary& vocabulary, WalkCounts& counts);

  Split get(Id trie_id, Id state);
  const Trie& trie(Id trie_id) const { return trie_id == kWholeTokens ? vocabulary_.trie : exits_[trie_id - 1]; }
  size_t bytes() const;

 private:
  Split compute(Id trie_id, Id state);
  std::optional<Slices::Shortcut> find_shortcut(Id trie_id, Id state);
  void walk(Id node, Id state, uint32_t depth);
  void visit(Id node, Id state, uint32_t depth);
  void leave(uint32_t begin, uint32_t end);
  Id intern_exits();

  Arena& arena_;
  const Vocabulary& vocabulary_;
  WalkCounts& counts_;

  Interner<IdPair> keys_;
  std::vector<std::optional<Split>> splits_;
  Pool token_sets_;
  ListInterner exit_lists_;
  std::deque<Trie> exits_;
  size_t trie_bytes_ = 0;
  std::vector<std::pair<Id, std::unique_ptr<Slices>>> slices_;

  // The walk in progress.
  const Trie* walked_ = nullptr;
  std::optional<Slices::Shortcut> shortcut_;
  std::vector<uint32_t> finish_depths_;
  std::vector<Id> inside_, ending_, leaving_, bitset_;
};

}  // namespace constrain
