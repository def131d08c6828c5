#include "word_list.hpp"

#include <algorithm>
#include <numeric>

#include "tables.hpp"

namespace constrain {
namespace {

// The rank of each suffix, by prefix doubling: comparing them whole is quadratic on repetitive text.
std::vector<uint32_t> rank_suffixes(const std::string& text) {
  const uint32_t size = size32(text);
  std::vector<uint32_t> rank(size);
  std::ranges::transform(text, rank.begin(), [](char byte) { return static_cast<uint8_t>(byte) + 1u; });
  std::vector<std::pair<uint64_t, uint32_t>> keyed(size);
  for (uint64_t width = 1; width < size; width *= 2) {
    for (uint32_t at = 0; at < size; ++at) {
      keyed[at] = {uint64_t{rank[at]} << 32 | (at + width < size ? rank[at + width] : 0), at};
    }
    std::ranges::sort(keyed);
    uint32_t distinct = 0;
    for (uint32_t at = 0; at < size; ++at) {
      distinct += at == 0 || keyed[at].first != keyed[at - 1].first;
      rank[keyed[at].second] = distinct;
    }
    if (distinct == size) break;
  }
  return rank;
}

}  // namespace

WordList WordList::of_options(std::vector<std::string_view> options) {
  sort_unique(options);
  WordList list;
  for (std::string_view option : options) {
    list.words_.push_back({size32(list.text_), size32(option)});
    list.text_ += option;
  }
  return list;
}

WordList WordList::of_chunk_runs(const std::vector<std::string_view>& chunks) {
  WordList list;
  list.to_boundary_.push_back(0);
  for (std::string_view chunk : chunks) {
    if (!chunk.empty()) list.words_.push_back({size32(list.text_), 0});
    list.text_ += chunk;
    for (uint32_t left = size32(chunk); left > 0; --left) list.to_boundary_.push_back(left - 1);
  }
  for (Word& word : list.words_) word.length = size32(list.text_) - word.start;
  const std::vector<uint32_t> rank = rank_suffixes(list.text_);
  std::ranges::sort(list.words_, {}, [&](Word word) { return rank[word.start]; });
  return list;
}

uint32_t WordList::first_above(Range range, int byte) const {
  const auto found = std::partition_point(words_.begin() + range.low, words_.begin() + range.high,
                                          [&](Word word) { return byte_at(word, range.depth) <= byte; });
  return static_cast<uint32_t>(found - words_.begin());
}

WordList::Range WordList::step(Range range, uint8_t byte) const {
  return {first_above(range, byte - 1), first_above(range, byte), range.depth + 1};
}

ByteSet WordList::next_bytes(Range range) const {
  ByteSet bytes;
  for (range.low = first_above(range, -1); range.low < range.high;) {
    const int byte = byte_at(words_[range.low], range.depth);
    bytes.set(static_cast<size_t>(byte));
    range.low = first_above(range, byte);
  }
  return bytes;
}

int WordList::only_byte(Range range) const {
  const int byte = byte_at(words_[range.low], range.depth);
  return byte == byte_at(words_[range.high - 1], range.depth) ? byte : -1;
}

uint32_t WordList::shortest(Range range) const {
  uint32_t best = kUnbounded;
  for (uint32_t at = range.low; at < range.high && best > 0; ++at) {
    const Word word = words_[at];
    best = std::min(
        best, to_boundary_.empty() ? word.length - range.depth : to_boundary_[word.start + range.depth]);
  }
  return best;
}

}  // namespace constrain
