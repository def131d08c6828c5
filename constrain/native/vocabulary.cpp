#include "vocabulary.hpp"

namespace constrain {
namespace {

std::vector<std::string> ordinary_tokens(std::vector<std::string> tokens, Ids special, Ids eos, size_t size) {
  if (tokens.size() > size || std::ranges::any_of(eos, [&](Id token) { return token >= size; }))
    throw std::invalid_argument("a token id lies outside the vocabulary");
  for (Id token : special) {
    if (token < tokens.size()) tokens[token].clear();
  }
  return tokens;
}

ByteSet bytes_in(const std::vector<std::string>& tokens) {
  ByteSet bytes;
  for (const std::string& token : tokens) {
    for (char byte : token) bytes.set(static_cast<uint8_t>(byte));
  }
  return bytes;
}

}  // namespace

Vocabulary::Vocabulary(std::vector<std::string> spellings, std::vector<Id> eos,
                       const std::vector<Id>& special, uint32_t width)
    : tokens(ordinary_tokens(std::move(spellings), special, eos, width)),
      eos_ids(std::move(eos)),
      size(width),
      mask_words(width / 32 + (width % 32 != 0)),
      trie(Trie::opened(tokens, whole_tokens(tokens))),
      alphabet(bytes_in(tokens)),
      slices(tokens, trie, alphabet, mask_words) {
  for (const std::string& token : tokens) longest = std::max(longest, size32(token));
}

std::vector<Id> Vocabulary::starting_with(std::string_view prefix) const {
  std::vector<Id> ids;
  if (const Id node = trie.find(prefix); node != kNone) {
    for (const Suffix& suffix : trie.under(node)) ids.push_back(suffix.token);
  }
  std::ranges::sort(ids);
  return ids;
}

bool Vocabulary::split(std::string_view text, std::vector<Id>& ids) const {
  std::vector<uint32_t> fewest(text.size() + 1, kUnbounded);
  std::vector<Id> first_token(text.size());
  fewest[text.size()] = 0;
  for (size_t start = text.size(); start-- > 0;) {
    Id node = Trie::kRoot;
    for (size_t end = start + 1; end <= text.size(); ++end) {
      node = trie.child(node, static_cast<uint8_t>(text[end - 1]));
      if (node == kNone) break;
      if (trie.ending_at(node).empty() || fewest[end] >= fewest[start]) continue;
      fewest[start] = fewest[end] + 1;
      first_token[start] = std::ranges::min(trie.ending_at(node), {}, &Suffix::token).token;
    }
  }
  if (fewest[0] == kUnbounded) return false;
  for (size_t at = 0; at < text.size(); at += tokens[ids.back()].size()) ids.push_back(first_token[at]);
  return true;
}

}  // namespace constrain
