#include "splits.hpp"

namespace constrain {
namespace {

constexpr uint32_t kMostSuffixesCopied = 128;

}  // namespace

Splits::Splits(Arena& arena, const Vocabulary& vocabulary, WalkCounts& counts)
    : arena_(arena), vocabulary_(vocabulary), counts_(counts), survivals_(arena, vocabulary.slices) {
  subtrees_.intern({0, Trie::kRoot, 0});
  tries_.push_back(&vocabulary.trie);
  for (const Slice& slice : vocabulary.slices.all) tries_.push_back(&slice.trie);
}

size_t Splits::bytes() const {
  return keys_.bytes() + splits_.capacity() * sizeof(splits_[0]) + pool_.bytes() + suffix_lists_.bytes() +
         subtrees_.bytes() + trie_bytes_ + survivals_.bytes() + coverings_.bytes();
}

const Trie& Splits::trie_of(Id subtree) {
  const auto [trie, root, depth] = subtrees_[subtree];
  if (holds_suffixes(trie)) open(trie, root, &Trie::open_all_under);
  return trie_at(trie);
}

void Splits::open(Id trie, Id node, void (Trie::*how)(Id)) {
  Trie& growing = suffix_tries_[trie - 1 - vocabulary_.slices.all.size()];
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
  enter_trie(trie);
  covered_.clear();
  finishes_.clear();
  departures_.clear();
  inside_.clear();
  ending_.clear();
  walk(root, state, depth, kNone);

  Split split{
      .bitset = bitset_of_covered(), .list = {}, .ending = pool_.store(ending_), .exits = find_exits()};
  // A list is set bit by bit in every mask, and a bitset of its own takes the room of a whole mask.
  if (inside_.size() <= vocabulary_.mask_words / (split.bitset.empty() ? 4 : 16)) {
    split.list = pool_.store(inside_);
  } else {
    bitset_.assign(split.bitset.begin(), split.bitset.end());
    bitset_.resize(vocabulary_.mask_words);
    for (Id token : inside_) set_bit(bitset_.data(), token);
    split.bitset = pool_.store(bitset_);
  }
  ++counts_.walks;
  counts_.dense_walks += !split.bitset.empty();
  return split;
}

Ids Splits::bitset_of_covered() {
  if (covered_.empty()) return {};
  Ids& known = memo_slot(covering_bitsets_, coverings_.intern(covered_), {});
  if (known.empty()) {
    bitset_.assign(vocabulary_.mask_words, 0);
    for (size_t at = 0; at < covered_.size(); at += 2)
      vocabulary_.slices.allow(vocabulary_.slices.all[covered_[at]], covered_[at + 1], bitset_.data());
    known = pool_.store(bitset_);
  }
  return known;
}

void Splits::enter_trie(Id trie) {
  walked_index_ = trie;
  walked_ = &trie_at(trie);
  longest_under_ = nullptr;
}

// Divides the tokens that run past `node`, where the terminal is in `state` and last could end at `finish`.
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
  if (walked_index_ == 0 && vocabulary_.slices.divides(node) && !arena_.only_literals(state))
    return walk_slices(node, state, depth, finish);
  for (Id child = parent.children; child < parent.children_end; ++child) {
    if (longest_under_ && longest_under_[child] <= covered_.back()) continue;
    if (const Id next = arena_.step(state, trie.labels[child]); next != Arena::kNothing) {
      visit(child, next, depth + 1, finish);
    } else if (finish != kNone) {
      leave(trie.nodes[child].begin, trie.nodes[child].end, finish);
    }
  }
}

// The same at the root of the vocabulary's trie, or after a lead.
void Splits::walk_slices(Id node, Id state, uint32_t depth, Id finish) {
  const Slices& slices = vocabulary_.slices;
  for (auto [index, end] = slices.under(node); index < end; ++index) {
    const Slice& slice = slices.all[index];
    enter_trie(index + 1);
    if ((slice.kinds_in_all & ~arena_.kinds(state)) && !(slice.kinds_in_any & arena_.last_kinds(state))) {
      leave(0, size32(slice.trie.suffixes), finish);
      continue;
    }
    const Survival survival =
        slice.char_class == kNone ? Survival{} : survivals_.find(state, slice.char_class);
    if (survival.length > 0) {
      const uint32_t longest = slice.longest_under[slice.root];
      covered_.insert(covered_.end(), {index, std::min(depth + survival.length, longest)});
      if (covered_.back() == longest || (survival.is_exact && finish == kNone)) continue;
      longest_under_ = slice.longest_under.data();
    }
    walk(slice.root, state, depth, finish);
  }
  enter_trie(0);
  if (node != Trie::kRoot) return;
  for (Id lead = walked_->nodes[node].children; lead < walked_->nodes[node].children_end; ++lead) {
    const Id next = slices.divides(lead) ? arena_.step(state, walked_->labels[lead]) : Arena::kNothing;
    if (next != Arena::kNothing) visit(lead, next, 1, kNone);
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
  finishes_.push_back({{walked_index_, node, depth}, finish});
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
  departures_.push_back({std::span(walked_->suffixes).subspan(begin, end - begin), finish});
}

Ids Splits::find_exits() {
  exits_.clear();
  leaving_.clear();
  for (const Finish& finish : finishes_) {
    if (finish.leaving > kMostSuffixesCopied) exits_.push_back(subtrees_.intern(finish.subtree));
  }
  for (const auto [suffixes, last] : departures_) {
    // More leave at each earlier finish, so the first that is used in place ends the chain.
    for (Id at = last; at != kNone && finishes_[at].leaving <= kMostSuffixesCopied;
         at = finishes_[at].previous) {
      for (const auto [token, offset] : suffixes)
        leaving_.push_back({token, offset + finishes_[at].subtree.depth});
    }
  }
  if (!leaving_.empty()) exits_.push_back(subtrees_.intern({merge_suffixes(), Trie::kRoot, 0}));
  return pool_.store(exits_);
}

// Many states leave the same suffixes; with one trie between them, they share all later splits too.
Id Splits::merge_suffixes() {
  // Only in a trie of suffixes can two paths leave the same one, or their order change.
  if (holds_suffixes(walked_index_)) sort_unique(leaving_);
  words_.clear();
  for (const auto [token, offset] : leaving_) words_.insert(words_.end(), {token, offset});
  const Id index = suffix_lists_.intern(words_);
  if (index == suffix_tries_.size()) {
    tries_.push_back(&suffix_tries_.emplace_back(vocabulary_.tokens, leaving_));
    trie_bytes_ += tries_.back()->bytes();
  }
  return size32(vocabulary_.slices.all) + 1 + index;
}

}  // namespace constrain
