#include "masker.hpp"

namespace constrain {
namespace {

// Splitting follows each thread alone. Past this many terminals in one token the parser is stepped instead,
// since it merges threads, and an ambiguous grammar would else cost time exponential in the token's length.
constexpr size_t kDeepestSplit = 8;

constexpr size_t kMostKeptBytes = 32 << 20;
// A mask that takes as long to write as this many bitsets is kept whole.
constexpr size_t kBitsetsWorthMerging = 4;

void write_union(std::span<const Ids> bitsets, std::span<const Ids> lists, std::span<uint32_t> mask) {
  if (bitsets.empty()) {
    std::ranges::fill(mask, 0u);
  } else {
    std::ranges::copy(bitsets[0], mask.begin());
  }
  // GCC runs this loop a word at a time if it is written with `std::ranges::transform`.
  for (size_t at = 1; at < bitsets.size(); ++at) {
    const uint32_t* const more = bitsets[at].data();
    for (size_t word = 0; word < mask.size(); ++word) mask[word] |= more[word];
  }
  for (Ids tokens : lists) {
    for (Id token : tokens) set_bit(mask.data(), token);
  }
}

}  // namespace

bool MaskRecipe::write(std::span<uint32_t> mask) const {
  const std::shared_ptr<const Splits> alive = splits.lock();
  if (!alive) return false;
  write_union(bitsets, lists, mask);
  for (Id token : refused) clear_bit(mask.data(), token);
  return true;
}

bool Masker::is_full() const { return bytes() > kMostKeptBytes; }

Position& Masker::scratch(size_t depth) {
  if (depth >= positions_.size()) positions_.resize(depth + 1);
  return positions_[depth];
}

void Masker::fill(const std::shared_ptr<Splits>& splits, Id position, uint32_t* mask) {
  const std::span whole(mask, vocabulary_.mask_words);
  if (const MaskRecipe* recipe = recipe_of(position); recipe && recipe->write(whole)) return;
  splits_ = splits.get();
  visited_.clear();
  bitsets_.clear();
  lists_.clear();
  walked_.clear();
  suspects_.clear();
  refused_.clear();
  collect(position, Splits::kWholeTokens, 0, false);
  allow_special_tokens(scratch(0));
  write_union(bitsets_, lists_, whole);
  for (Id token : walked_) set_bit(mask, token);
  recheck_suspects(position, mask);
  if (!is_full()) keep_recipe(splits, position, whole);
}

void Masker::keep_recipe(const std::shared_ptr<Splits>& splits, Id position, Ids mask) {
  size_t writes = bitsets_.size() * mask.size() + walked_.size() + refused_.size();
  for (Ids tokens : lists_) writes += tokens.size();
  if (writes >= kBitsetsWorthMerging * mask.size() && bytes() < kMostKeptBytes / 2) {
    bitsets_ = {words_.store(mask)};
    lists_.clear();
    refused_.clear();
  } else if (!walked_.empty()) {
    lists_.push_back(words_.store(walked_));
  }
  recipes_.push_back({splits, sets_.store(bitsets_), sets_.store(lists_), words_.store(refused_)});
  memo_slot(recipe_of_position_, position, nullptr) = &recipes_.back();
}

// Allows the tokens of the subtree that can go on from the position. `after_key` says that a key has ended
// earlier in these tokens. It was not recorded, so the splits would let it come again.
void Masker::collect(Id position, Id subtree, size_t depth, bool after_key) {
  if (!visited_.insert({position, subtree, after_key}).second) return;
  Position& here = scratch(depth);
  parser_.load(position, here);
  if (depth == kDeepestSplit) {
    const size_t before = walked_.size();
    walk(splits_->trie_of(subtree), splits_->root_of(subtree), depth);
    if (after_key)
      suspects_.insert(suspects_.end(), walked_.begin() + static_cast<ptrdiff_t>(before), walked_.end());
    return;
  }
  // The terminals that other threads expect here must yield to a lazy one too, which splits cannot see.
  if (depth > 0 && std::ranges::any_of(here.events, is_trigger, &IdPair::first)) suspect_all(subtree);
  for (const Thread& thread : here.threads) {
    const auto [state, taken_keys] = parser_.chart.arena.relax(thread.state);
    const Split split = splits_->get(subtree, state);
    allow(split);
    if (thread.recording == Recording::NamedKey) {
      // What follows depends on which key it was, so the few tokens that run past its end are stepped.
      for (Id rest : split.exits) {
        for (const Suffix& suffix : splits_->past(rest)) walked_.push_back(suffix.token);
        suspect_all(rest);
      }
      continue;
    }
    const bool is_key = thread.recording != Recording::No;
    Split taken;
    if (thread.recording == Recording::LastKey || (is_key && after_key)) {
      // No separator can follow the last key, and a second key in one token may repeat the first.
      if (after_key) suspect_inside(subtree, split);
      suspects_.insert(suspects_.end(), split.ending.begin(), split.ending.end());
      for (Id rest : split.exits) suspect_all(rest);
    } else if (taken_keys != Arena::kNothing) {
      taken = splits_->get(subtree, taken_keys);
      suspects_.insert(suspects_.end(), taken.ending.begin(), taken.ending.end());
    }
    // An exit that both have is the end of a taken key, where this thread cannot finish.
    for (Id rest : taken.exits) {
      if (!std::ranges::count(split.exits, rest)) suspect_all(rest);
    }
    for (Id rest : split.exits) {
      if (!std::ranges::count(taken.exits, rest))
        collect(parser_.expand(thread.kernel), rest, depth + 1, after_key || is_key);
    }
  }
}

void Masker::allow(const Split& split) {
  const auto address = [](Ids set) { return set.data(); };
  if (!split.bitset.empty() && !std::ranges::count(bitsets_, split.bitset.data(), address))
    bitsets_.push_back(split.bitset);
  if (!split.list.empty()) lists_.push_back(split.list);
  if (!split.ending.empty()) lists_.push_back(split.ending);
}

void Masker::allow_special_tokens(const Position& position) {
  for (const auto [event, kernel] : position.events) {
    if (event & kSpecialToken) walked_.push_back(event & ~kSpecialToken);
  }
  if (position.can_end) lists_.push_back(vocabulary_.eos_ids);
}

void Masker::suspect_all(Id subtree) {
  for (const Suffix& suffix : splits_->past(subtree)) suspects_.push_back(suffix.token);
}

void Masker::suspect_inside(Id subtree, const Split& split) {
  if (!split.bitset.empty()) return suspect_all(subtree);
  suspects_.insert(suspects_.end(), split.list.begin(), split.list.end());
}

void Masker::recheck_suspects(Id position, uint32_t* mask) {
  for (Id token : suspects_) {
    if (!test_bit(mask, token)) continue;
    const std::string& bytes = vocabulary_.tokens[token];
    parser_.load(position, scratch(0));
    if (parser_.advance(scratch(0), bytes) == bytes.size()) continue;
    clear_bit(mask, token);
    refused_.push_back(token);
  }
}

// Steps the position in `scratch(depth)` through the subtree, and notes the tokens below `node` that survive.
void Masker::walk(const Trie& trie, Id node, size_t depth) {
  Position& next = scratch(depth + 1);
  for (Id child = trie.nodes[node].children; child < trie.nodes[node].children_end; ++child) {
    parser_.chart.arena.poll();
    if (!parser_.advance(positions_[depth], trie.labels[child], next)) continue;
    for (const Suffix& suffix : trie.ending_at(child)) walked_.push_back(suffix.token);
    walk(trie, child, depth + 1);
  }
}

void Masker::fill_after(std::string_view prefix, Id position, uint32_t* mask) {
  std::fill_n(mask, vocabulary_.mask_words, 0u);
  const Id node = vocabulary_.trie.find(prefix);
  if (node == kNone) return;
  walked_.clear();
  parser_.load(position, scratch(0));
  walk(vocabulary_.trie, node, 0);
  for (Id token : walked_) set_bit(mask, token);
}

}  // namespace constrain
