// A sorted list of byte strings that acts as a trie without being built into one: the words that share a
// prefix are a range of the list. It serves large option lists and, as a suffix array, `substring`.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common.hpp"

namespace constrain {

class WordList {
 public:
  // The words [low, high), which agree on their first `depth` bytes.
  struct Range {
    uint32_t low, high, depth;
  };

  static WordList of_options(std::vector<std::string_view> options);
  static WordList of_chunk_runs(const std::vector<std::string_view>& chunks);

  Range all() const { return {0, size32(words_), 0}; }
  Range step(Range range, uint8_t byte) const;
  ByteSet next_bytes(Range range) const;
  // The next byte of every word, or -1 if they differ or one has ended.
  int only_byte(Range range) const;
  // The fewest bytes that lead from this range to the end of a word.
  uint32_t shortest(Range range) const;
  size_t bytes() const { return text_.size() + words_.size() * sizeof(Word) + to_boundary_.size() * 4; }

 private:
  struct Word {
    uint32_t start, length;
  };

  // -1 once the word has ended, which is also how words sort.
  int byte_at(Word word, uint32_t depth) const {
    return depth < word.length ? static_cast<uint8_t>(text_[word.start + depth]) : -1;
  }
  uint32_t first_above(Range range, int byte) const;

  std::string text_;
  std::vector<Word> words_;
  std::vector<uint32_t> to_boundary_;  // For chunk runs: bytes from each offset to the next end of a chunk.
};

}  // namespace constrain
