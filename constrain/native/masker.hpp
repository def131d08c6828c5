// Puts a position's mask together from cached splits.
//
// Each thread allows the tokens inside its split. The tokens that run past its terminal are subtrees, which
// the threads of the next position split in the same way. Splits cannot see which key was written. One that
// must not repeat is first taken as any key, and the few tokens that this could wrongly allow, the suspects,
// are then stepped through the parser, as are those that run past a NamedKey.
#pragma once

#include "parser.hpp"
#include "splits.hpp"

namespace constrain {

// The sets of tokens that make up one position's mask. It never changes, so it is read without a lock.
struct MaskRecipe {
  // False, with nothing written, if the splits that it points into have been dropped.
  bool write(std::span<uint32_t> mask) const;

  std::weak_ptr<const Splits> splits;
  std::span<const Ids> bitsets, lists;
  Ids refused;
};

class Masker {
 public:
  Masker(Parser& parser, const Vocabulary& vocabulary) : parser_(parser), vocabulary_(vocabulary) {}

  // Sets the bits of the tokens that the position allows, and clears the rest.
  void fill(const std::shared_ptr<Splits>& splits, Id position, uint32_t* mask);
  // The same for what is left of the ordinary tokens that run past `prefix`.
  void fill_after(std::string_view prefix, Id position, uint32_t* mask);

  // Null until the position has been filled. A recipe lives as long as the masker.
  const MaskRecipe* recipe_of(Id position) const {
    return position < recipe_of_position_.size() ? recipe_of_position_[position] : nullptr;
  }
  // A full masker keeps no more recipes.
  bool is_full() const;

 private:
  void collect(Id position, Id subtree, size_t depth, bool after_key);
  void allow(const Split& split);
  void allow_special_tokens(const Position& position);
  void suspect_all(Id subtree);
  void suspect_inside(Id subtree, const Split& split);
  void recheck_suspects(Id position, uint32_t* mask);
  void keep_recipe(const std::shared_ptr<Splits>& splits, Id position, Ids mask);
  void walk(const Trie& trie, Id node, size_t depth);
  Position& scratch(size_t depth);
  size_t bytes() const { return recipes_.size() * sizeof(MaskRecipe) + sets_.bytes() + words_.bytes(); }

  Parser& parser_;
  const Vocabulary& vocabulary_;

  std::deque<MaskRecipe> recipes_;
  std::vector<const MaskRecipe*> recipe_of_position_;
  Pool<Ids> sets_;
  Pool<Id> words_;

  // The fill in progress.
  struct Visit {
    Id position, subtree, after_key;
  };
  Splits* splits_ = nullptr;
  Interner<Visit> visited_;
  std::vector<Ids> bitsets_, lists_;
  std::vector<Id> walked_, suspects_, refused_;
  std::deque<Position> positions_;
};

}  // namespace constrain
