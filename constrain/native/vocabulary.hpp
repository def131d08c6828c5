// The tokens of a model, which never change. Special tokens are kept out of the tries, so no text can be
// mistaken for one.
#pragma once

#include "slices.hpp"

namespace constrain {

struct Vocabulary {
  Vocabulary(std::vector<std::string> spellings, std::vector<Id> eos, const std::vector<Id>& special,
             uint32_t width);
  Vocabulary(const Vocabulary&) = delete;

  bool is_ordinary(Id token) const { return token < tokens.size() && !tokens[token].empty(); }
  std::vector<Id> starting_with(std::string_view prefix) const;
  // The fewest tokens that spell `text`; false if none do.
  bool split(std::string_view text, std::vector<Id>& ids) const;

  std::vector<std::string> tokens;  // Empty for special tokens.
  std::vector<Id> eos_ids;
  uint32_t size;
  uint32_t mask_words;
  Trie trie;
  uint32_t longest = 0;
  ByteSet alphabet;
  Slices slices;
};

}  // namespace constrain
