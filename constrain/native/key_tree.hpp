// Any subset of a long list of keys as one pattern, so that the parser needs one thread and not one a key.
//
// The pattern is shaped as a trie. From one subset to the next, only the paths of the keys that differ are
// rebuilt, so an object with n keys does not cost n squared states.
#pragma once

#include "arena.hpp"
#include "trie.hpp"

namespace constrain {

class KeyTree {
 public:
  // Each pattern is a literal, or kNothing.
  KeyTree(Arena& arena, Ids patterns);
  KeyTree(const KeyTree&) = delete;

  // Whether the text of a key always says which one it is.
  bool is_unambiguous() const;
  // `chosen` is a bitset of the keys.
  Id union_of(Arena& arena, Ids chosen);
  const std::string& key(Id index) const { return keys_[index]; }
  Id index_of(std::string_view text) const { return trie_.ending_at(trie_.find(text))[0].token; }

 private:
  Id pattern_at(Arena& arena, Id node) const;

  std::vector<std::string> keys_;
  Trie trie_;
  std::vector<uint32_t> chosen_;
  std::vector<Id> patterns_;  // By node: what is left of the chosen keys.
  std::vector<Id> stale_;
};

}  // namespace constrain
