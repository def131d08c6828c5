#include "splits.hpp"

namespace constrain {
namespace {

constexpr uint32_t kMostSuffixesCopied = 128;

}  // namespace

Splits::Splits(Arena& arena, const Vocabulary& vocabulary, WholeSlices& whole_slices, WalkCounts& counts)
    : arena_(arena), vocabulary_(vocabulary), whole_slices_(whole_slices), counts_(counts) {
  subtrees_.intern({0, Trie::kRoot, 0});
}

size_t Splits::bytes() const {
  size_t total =
      keys_.bytes() + splits_.capacity() * sizeof(splits_[0]) + pool_.bytes() + suffix_lists_.bytes();
  for (const auto& [subtree, slices] : slices_) total += slices->bytes();
  return total + subtrees_.bytes() + trie_bytes_;
}

const Trie& Splits::trie_of(Id subtree) {
  const auto [trie, root, depth] = subtrees_[subtree];
  if (trie != 0) open(trie, root, &Trie::open_all_under);
  return trie_at(trie);
}

void Splits::open(Id trie, Id node, void (Trie::*how)(Id)) {
  Trie& growing = suffix_tries_[trie - 1];
  const size_t before = growing.bytes();
  (growing.*how)(node);
  trie_bytes_ += growing.bytes() - before;
}

Split Splits::get(Id subtree, Id state) {
  // Most pairs are a keyword and a few suffixes that begin otherwise; they are not worth an entry.
  if (const int byte = arena_.only_byte(state); byte >= 0) {
    if (trie_at(subtrees_[subtree].trie).child(root_of(subtree), static_cast<uint8_t>(byte)) == kNone)
      return {};
  }
  state = arena_.clamp_counts(state, vocabulary_.longest);
  std::optional<Split>& known = memo_slot(splits_, keys_.intern({subtree, state}), {});
  if (!known) known = compute(subtree, state);
  return *known;
}

Split Splits::compute(Id subtree, Id state) {
  const auto [trie, root, depth] = subtrees_[subtree];
  walked_index_ = trie;
  walked_ = &trie_at(trie);
  shortcut_ = find_shortcut(subtree, state);
  finishes_.clear();
  departures_.clear();
  inside_.clear();
  ending_.clear();
  dense_.clear();
  if (shortcut_) dense_.assign(shortcut_->allowed, shortcut_->allowed + vocabulary_.mask_words);
  if (subtree == kWholeTokens && arena_.only_byte(state) < 0) {
    walk_whole_tokens(state);
  } else {
    walk(root, state, depth, kNone);
  }
  ++counts_.walks;

  Split split{.sparse = {}, .ending = pool_.store(ending_), .exits = find_exits()};
  if (dense_.empty() && inside_.size() <= vocabulary_.mask_words / 4) {
    split.sparse = pool_.store(inside_);
    return split;
  }
  ++counts_.dense_walks;
  dense_.resize(vocabulary_.mask_words);
  for (Id token : inside_) set_bit(dense_.data(), token);
  split.dense = pool_.store(dense_).data();
  return split;
}

std::optional<Slices::Shortcut> Splits::find_shortcut(Id subtree, Id state) {
  if (past(subtree).size() < Slices::kFewestTokens) return std::nullopt;
  if (subtree == kWholeTokens) return whole_slices_.from_start.find(state);
  for (const auto& [sliced, slices] : slices_) {
    if (sliced == subtree) return slices->find(state);
  }
  slices_.emplace_back(subtree, std::make_unique<Slices>(arena_, vocabulary_, trie_of(subtree),
                                                         std::vector{root_of(subtree)}));
  return slices_.back().second->find(state);
}

// As `walk`, but each first byte that the shortcut serves badly may take one of its own.
void Splits::walk_whole_tokens(Id state) {
  constexpr uint8_t kMostTokensLength = 12;
  const Trie& trie = vocabulary_.trie;
  const std::optional<Slices::Shortcut> common = shortcut_;
  std::optional<Slices::Shortcut> own;
  Id own_state = kNone;
  for (Id child = trie.nodes[Trie::kRoot].children; child < trie.nodes[Trie::kRoot].children_end; ++child) {
    if (common && common->longest_below[child] <= common->length) continue;
    const uint8_t byte = trie.labels[child];
    const Id next = arena_.step(state, byte);
    if (next == Arena::kNothing) continue;
    shortcut_ = common;
    const uint8_t served =
        common && arena_.step(common->pattern, byte) != Arena::kNothing ? common->length : 0;
    const std::vector<uint32_t>& tokens = whole_slices_.beginning_with[byte];
    if (served < kMostTokensLength && !tokens.empty()) {
      if (std::exchange(own_state, next) != next) own = whole_slices_.after_first_byte.find(next);
      if (own && own->length >= served) {
        shortcut_ = own;
        dense_.resize(tokens.size());
        for (size_t word = 0; word < tokens.size(); ++word) dense_[word] |= own->allowed[word] & tokens[word];
      }
    }
    visit(child, next, 1, kNone);
  }
}

// Sorts the tokens that run past `node`, which `state` has reached alive.
void Splits::walk(Id node, Id state, uint32_t depth, Id finish) {
  const Trie& trie = *walked_;
  const Trie::Node parent = trie.nodes[node];
  if (const int byte = arena_.only_byte(state); byte >= 0) {
    const Id child = trie.child(node, static_cast<uint8_t>(byte));
    const Id next = child == kNone ? Arena::kNothing : arena_.step(state, static_cast<uint8_t>(byte));
    if (next == Arena::kNothing) return leave(parent.own_end, parent.end, finish);
    leave(parent.own_end, trie.nodes[child].begin, finish);
    visit(child, next, depth + 1, finish);
    return leave(trie.nodes[child].end, parent.end, finish);
  }
  for (Id child = parent.children; child < parent.children_end; ++child) {
    if (shortcut_ && shortcut_->longest_below[child] <= shortcut_->length) continue;
    if (const Id next = arena_.step(state, trie.labels[child]); next != Arena::kNothing) {
      visit(child, next, depth + 1, finish);
    } else if (finish != kNone) {
      leave(trie.nodes[child].begin, trie.nodes[child].end, finish);
    }
  }
}

void Splits::visit(Id node, Id state, uint32_t depth, Id finish) {
  ++counts_.nodes_visited;
  if (!walked_->is_open(node)) open(walked_index_, node, &Trie::open);
  const Trie::Node here = walked_->nodes[node];
  std::vector<Id>& survivors = arena_.nullable(state) && arena_.only_literals(state) ? ending_ : inside_;
  for (const Suffix& suffix : walked_->ending_at(node)) survivors.push_back(suffix.token);
  if (here.own_end == here.end) return;
  if (!arena_.nullable(state)) return walk(node, state, depth, finish);

  const Id own = size32(finishes_);
  finishes_.push_back({node, finish, depth});
  if (state == Arena::kEpsilon) {
    leave(here.own_end, here.end, own);
  } else {
    walk(node, state, depth, own);
  }
  if (finishes_[own].leaving == 0) {
    finishes_.pop_back();
  } else if (finish != kNone) {
    finishes_[finish].leaving += finishes_[own].leaving;
  }
}

void Splits::leave(uint32_t begin, uint32_t end, Id finish) {
  if (finish == kNone || begin == end) return;
  finishes_[finish].leaving += end - begin;
  departures_.push_back({begin, end, finish});
}

Ids Splits::find_exits() {
  exits_.clear();
  leaving_.clear();
  for (const Finish& finish : finishes_) {
    if (finish.leaving > kMostSuffixesCopied)
      exits_.push_back(subtrees_.intern({walked_index_, finish.node, finish.depth}));
  }
  for (const auto [begin, end, last] : departures_) {
    // More leave at each earlier finish, so the first that is used in place ends the chain.
    for (Id at = last; at != kNone && finishes_[at].leaving <= kMostSuffixesCopied;
         at = finishes_[at].previous) {
      for (uint32_t index = begin; index < end; ++index) {
        const auto [token, offset] = walked_->suffixes[index];
        leaving_.push_back({token, offset + finishes_[at].depth});
      }
    }
  }
  if (!leaving_.empty()) exits_.push_back(subtrees_.intern({merge_suffixes(), Trie::kRoot, 0}));
  return pool_.store(exits_);
}

// Many states leave the same suffixes; with one trie between them, they share all later splits too.
Id Splits::merge_suffixes() {
  // Only in a trie of suffixes can two paths leave the same one, or their order change.
  if (walked_index_ != 0) sort_unique(leaving_);
  words_.clear();
  for (const auto [token, offset] : leaving_) words_.insert(words_.end(), {token, offset});
  const Id index = suffix_lists_.intern(words_);
  if (index == suffix_tries_.size())
    trie_bytes_ += suffix_tries_.emplace_back(vocabulary_.tokens, leaving_).bytes();
  return index + 1;
}

}  // namespace constrain
