// Puts a position's mask together from cached splits.
//
// Each thread allows the tokens inside its split. The tokens that run past its terminal are subtrees, which
// the threads of the next position split in the same way. Splits cannot see which key was written. One that
// must not repeat is first taken as any key, and the few tokens that this could wrongly allow are then
// stepped, as are those that run past a NamedKey.
#pragma once

#include "parser.hpp"
#include "splits.hpp"

namespace constrain {

class Masker {
 public:
  Masker(Parser& parser, const Vocabulary& vocabulary) : parser_(parser), vocabulary_(vocabulary) {}

  // Sets the bits of the ordinary tokens that the position allows, and clears the rest.
  void fill(Splits& splits, Id position, uint32_t* mask);
  // The same for what is left of the tokens that run past `prefix`.
  void fill_after(std::string_view prefix, Id position, uint32_t* mask);

 private:
  void collect(Id position, Id subtree, size_t depth, bool after_key);
  void allow(const Split& split);
  void suspect_finishers(const Split& split);
  void suspect_all(Id subtree);
  void recheck_suspects(Id position);
  void walk(const Trie& trie, Id node, size_t depth);
  void write_allowed();
  Position& scratch(size_t depth);

  Parser& parser_;
  const Vocabulary& vocabulary_;

  // Whole masks, of the positions that were costly to put together.
  Pool kept_masks_;
  std::vector<const uint32_t*> mask_of_position_;

  // The fill in progress.
  struct Visit {
    Id position, subtree, after_key;
  };
  Splits* splits_ = nullptr;
  uint32_t* mask_ = nullptr;
  size_t work_ = 0;
  Interner<Visit> visited_;
  std::vector<const uint32_t*> dense_;
  std::vector<Ids> sparse_;
  std::vector<Id> walked_, suspects_;
  std::deque<Position> positions_;
};

}  // namespace constrain
