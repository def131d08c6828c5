#include "trie.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

namespace constrain {
namespace {

struct Keyed {
  int key;  // 0 if the suffix has ended, else its next byte plus one.
  Suffix suffix;
};

void sort_by_key(std::vector<Keyed>& keyed) {
  if (std::ranges::is_sorted(keyed, {}, &Keyed::key)) return;
  if (keyed.size() < 128) {
    std::ranges::sort(keyed, {}, &Keyed::key);
    return;
  }
  std::array<uint32_t, 258> starts{};
  for (const Keyed& entry : keyed) ++starts[static_cast<size_t>(entry.key) + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<Keyed> sorted(keyed.size());
  for (const Keyed& entry : keyed) sorted[starts[static_cast<size_t>(entry.key)]++] = entry;
  keyed.swap(sorted);
}

std::vector<std::string> without_special(std::vector<std::string> tokens, const std::vector<Id>& special) {
  for (Id token : special) {
    if (token < tokens.size()) tokens[token].clear();
  }
  return tokens;
}

}  // namespace

std::vector<Suffix> whole_tokens(const std::vector<std::string>& tokens) {
  std::vector<Suffix> whole;
  for (Id token = 0; token < tokens.size(); ++token) {
    if (!tokens[token].empty()) whole.push_back({token, 0});
  }
  return whole;
}

Trie::Trie(const std::vector<std::string>& tokens, std::vector<Suffix> members)
    : nodes{{kNone, 0, 0, 0, size32(members)}}, labels{0}, suffixes(std::move(members)), tokens_(tokens) {
  open(kRoot);
}

// One pass of a radix sort.
void Trie::open(Id node) {
  const uint32_t depth = nodes[node].children_end;
  std::vector<Keyed> keyed;
  keyed.reserve(under(node).size());
  for (const Suffix& suffix : under(node)) {
    const std::string& token = tokens_[suffix.token];
    const size_t at = size_t{suffix.offset} + depth;
    keyed.push_back({at < token.size() ? static_cast<uint8_t>(token[at]) + 1 : 0, suffix});
  }
  sort_by_key(keyed);

  nodes[node].children = size32(nodes);
  int last_key = 0;
  for (uint32_t at = nodes[node].begin; const auto& [key, suffix] : keyed) {
    suffixes[at] = suffix;
    if (key != last_key) {
      nodes.push_back({kNone, depth + 1, at, at, at});
      labels.push_back(static_cast<uint8_t>(key - 1));
      last_key = key;
    }
    (key == 0 ? nodes[node].own_end : nodes.back().end) = ++at;
  }
  nodes[node].children_end = size32(nodes);
}

// Depth first, so that a walk reads memory nearly in order.
void Trie::open_all_under(Id top) {
  for (std::vector<Id> pending{top}; !pending.empty();) {
    const Id node = pending.back();
    pending.pop_back();
    if (!is_open(node)) open(node);
    for (Id next = nodes[node].children_end; next > nodes[node].children; --next) pending.push_back(next - 1);
  }
}

Id Trie::child(Id node, uint8_t byte) const {
  const Node& parent = nodes[node];
  const void* found =
      std::memchr(labels.data() + parent.children, byte, parent.children_end - parent.children);
  return found ? static_cast<Id>(static_cast<const uint8_t*>(found) - labels.data()) : kNone;
}

Id Trie::find(std::string_view prefix) const {
  Id node = kRoot;
  for (size_t at = 0; at < prefix.size() && node != kNone; ++at)
    node = child(node, static_cast<uint8_t>(prefix[at]));
  return node;
}

Vocabulary::Vocabulary(std::vector<std::string> spellings, std::vector<Id> eos,
                       const std::vector<Id>& special, uint32_t width)
    : tokens(without_special(std::move(spellings), special)),
      eos_ids(std::move(eos)),
      size(width),
      mask_words(width / 32 + (width % 32 != 0)),
      trie(tokens, whole_tokens(tokens)) {
  if (tokens.size() > size || std::ranges::any_of(eos_ids, [&](Id token) { return token >= size; })) {
    throw std::invalid_argument("a token id lies outside the vocabulary");
  }
  trie.open_all_under(Trie::kRoot);
  for (const std::string& token : tokens) longest = std::max(longest, size32(token));
  for (size_t node = 1; node < trie.labels.size(); ++node) alphabet.set(trie.labels[node]);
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
