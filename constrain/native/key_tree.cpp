#include "key_tree.hpp"

namespace constrain {
namespace {

std::vector<std::string> spelled(Arena& arena, Ids patterns) {
  std::vector<std::string> keys;
  for (Id state : patterns) {
    std::string& key = keys.emplace_back();
    for (int byte; (byte = arena.only_byte(state)) >= 0;
         state = arena.step(state, static_cast<uint8_t>(byte)))
      key += static_cast<char>(byte);
  }
  return keys;
}

}  // namespace

KeyTree::KeyTree(Arena& arena, Ids patterns)
    : keys_(spelled(arena, patterns)),
      trie_(Trie::opened(keys_, whole_tokens(keys_))),
      chosen_((keys_.size() + 31) / 32),
      patterns_(trie_.nodes.size(), Arena::kNothing) {}

bool KeyTree::is_unambiguous() const {
  return std::ranges::all_of(trie_.nodes,
                             [](const Trie::Node& node) { return node.own_end - node.begin < 2; });
}

Id KeyTree::union_of(Arena& arena, Ids chosen) {
  for_each_difference(chosen_, chosen, [&](Id index) {
    stale_.push_back(Trie::kRoot);
    for (char byte : keys_[index]) stale_.push_back(trie_.child(stale_.back(), static_cast<uint8_t>(byte)));
  });
  chosen_.assign(chosen.begin(), chosen.end());
  // Children come after their parents.
  for (sort_unique(stale_); !stale_.empty(); stale_.pop_back())
    patterns_[stale_.back()] = pattern_at(arena, stale_.back());
  return patterns_[Trie::kRoot];
}

Id KeyTree::pattern_at(Arena& arena, Id node) const {
  std::vector<Id> branches;
  for (const Suffix& ending : trie_.ending_at(node)) {
    if (test_bit(chosen_.data(), ending.token)) branches.push_back(Arena::kEpsilon);
  }
  for (Id child = trie_.nodes[node].children; child < trie_.nodes[node].children_end; ++child) {
    const auto label = static_cast<char>(trie_.labels[child]);
    branches.push_back(arena.concat(arena.literal({&label, 1}), patterns_[child]));
  }
  return arena.any_of(std::move(branches));
}

}  // namespace constrain
