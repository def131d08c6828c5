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

Trie Trie::opened(const std::vector<std::string>& tokens, std::vector<Suffix> members) {
  Trie trie(tokens, std::move(members));
  trie.open_all_under(kRoot);
  return trie;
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

}  // namespace constrain
