#include "splits.hpp"

namespace constrain {
namespace {

// A smaller trie is walked faster than it is sliced.
constexpr size_t kSlicedTrieSize = 4096;

}  // namespace

Splits::Splits(Arena& arena, const Vocabulary& vocabulary, WalkCounts& counts)
    : arena_(arena), vocabulary_(vocabulary), counts_(counts) {}

size_t Splits::bytes() const {
  size_t total = keys_.bytes() + splits_.capacity() * sizeof(splits_[0]) + token_sets_.bytes() + exit_lists_.bytes();
  for (const auto& [trie_id, slices] : slices_) total += slices->bytes();
  return total + trie_bytes_;
}

Split Splits::get(Id trie_id, Id state) {
  std::optional<Split>& known =
      memo_slot(splits_, keys_.intern({trie_id, arena_.clamp_counts(state, vocabulary_.longest)}), {});
  if (!known) known = compute(trie_id, state);
  return *known;
}

Split Splits::compute(Id trie_id, Id state) {
  state = arena_.clamp_counts(state, vocabulary_.longest);
  walked_ = &trie(trie_id);
  shortcut_ = find_shortcut(trie_id, state);
  for (auto* scratch : {&finish_depths_, &inside_, &ending_, &leaving_}) scratch->clear();
  walk(Trie::kRoot, state, 0);
  ++counts_.walks;

  Split split{.sparse = {}, .ending = token_sets_.store(ending_), .exits = intern_exits()};
  if (!shortcut_ && inside_.size() <= vocabulary_.mask_words / 4) {
    split.sparse = token_sets_.store(inside_);
    return split;
  }
  ++counts_.dense_walks;
  bitset_.assign(vocabulary_.mask_words, 0);
  if (shortcut_) std::copy_n(shortcut_->allowed, bitset_.size(), bitset_.begin());
  for (Id token : inside_) set_bit(bitset_.data(), token);
  split.dense = token_sets_.store(bitset_).data();
  return split;
}

std::optional<Slices::Shortcut> Splits::find_shortcut(Id trie_id, Id state) {
  if (walked_->suffixes.size() < kSlicedTrieSize) return std::nullopt;
  for (const auto& [sliced, slices] : slices_) {
    if (sliced == trie_id) return slices->find(state);
  }
  slices_.emplace_back(trie_id, std::make_unique<Slices>(arena_, vocabulary_, *walked_));
  return slices_.back().second->find(state);
}

// Sorts the tokens below `node`, which `state` has reached alive.
void Splits::walk(Id node, Id state, uint32_t depth) {
  const Trie& trie = *walked_;
  const Trie::Node parent = trie.nodes[node];
  if (const int byte = arena_.literal_byte(state); byte >= 0 && finish_depths_.empty()) {
    const Id child = trie.child(node, static_cast<uint8_t>(byte));
    if (child != kNone) visit(child, arena_.step(state, static_cast<uint8_t>(byte)), depth + 1);
    return;
  }
  for (Id child = parent.children; child < parent.children_end; ++child) {
    if (shortcut_ && shortcut_->longest_below[child] <= shortcut_->length) continue;
    if (const Id next = arena_.step(state, trie.labels[child]); next != Arena::kNothing) {
      visit(child, next, depth + 1);
    } else if (!finish_depths_.empty()) {
      leave(trie.nodes[child].begin, trie.nodes[child].end);
    }
  }
}

void Splits::visit(Id node, Id state, uint32_t depth) {
  ++counts_.nodes_visited;
  const Trie::Node here = walked_->nodes[node];
  std::vector<Id>& survivors = state == Arena::kEpsilon ? ending_ : inside_;
  for (const Suffix& suffix : walked_->ending_at(node)) survivors.push_back(suffix.token);
  if (here.own_end == here.end) return;
  const bool finishes = arena_.nullable(state);
  if (finishes) finish_depths_.push_back(depth);
  if (state == Arena::kEpsilon) {
    leave(here.own_end, here.end);
  } else {
    walk(node, state, depth);
  }
  if (finishes) finish_depths_.pop_back();
}

// These tokens die in the terminal, so they go on from each place where it could have finished.
void Splits::leave(uint32_t begin, uint32_t end) {
  for (uint32_t at = begin; at < end; ++at) {
    const Suffix suffix = walked_->suffixes[at];
    for (uint32_t depth : finish_depths_) {
      leaving_.push_back(suffix.token);
      leaving_.push_back(suffix.offset + depth);
    }
  }
}

// Many states leave the same suffixes; with one trie between them, they share all later splits too.
Id Splits::intern_exits() {
  if (leaving_.empty()) return kNone;
  const Id index = exit_lists_.intern(leaving_);
  if (index == exits_.size()) {
    std::vector<IdPair> pairs;
    for (size_t at = 0; at < leaving_.size(); at += 2) pairs.push_back({leaving_[at], leaving_[at + 1]});
    // Only a trie of suffixes holds a token twice.
    if (walked_ != &vocabulary_.trie) sort_unique(pairs);
    std::vector<Suffix> suffixes;
    for (const auto [token, offset] : pairs) suffixes.push_back({token, offset});
    trie_bytes_ += exits_.emplace_back(vocabulary_.tokens, std::move(suffixes)).bytes();
  }
  return index + 1;
}

}  // namespace constrain
