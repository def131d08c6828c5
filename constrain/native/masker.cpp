#include "masker.hpp"

namespace constrain {
namespace {

// Splitting follows each thread alone. Past this many terminals in one token the parser is stepped instead,
// since it merges threads, and an ambiguous grammar would else cost time exponential in the token's length.
constexpr size_t kDeepestSplit = 8;

// In units of about one hash look-up.
constexpr size_t kWorkWorthKeeping = 200;
constexpr size_t kWorkPerDenseSet = 25;
constexpr size_t kMostKeptBytes = 16 << 20;

}  // namespace

Position& Masker::scratch(size_t depth) {
  if (depth >= positions_.size()) positions_.resize(depth + 1);
  return positions_[depth];
}

void Masker::fill(Splits& splits, Id position, uint32_t* mask) {
  if (position < mask_of_position_.size() && mask_of_position_[position]) {
    std::copy_n(mask_of_position_[position], vocabulary_.mask_words, mask);
    return;
  }
  splits_ = &splits;
  mask_ = mask;
  work_ = 0;
  visited_.clear();
  dense_.clear();
  sparse_.clear();
  walked_.clear();
  suspects_.clear();
  collect(position, Splits::kWholeTokens, 0, false);
  write_allowed();
  // A position inside a key is unlikely to come again, so checking suspects does not count as work.
  const bool worth_keeping = work_ >= kWorkWorthKeeping;
  recheck_suspects(position);
  if (!worth_keeping) return;
  if (kept_masks_.bytes() > kMostKeptBytes) {
    kept_masks_ = {};
    mask_of_position_.clear();
  }
  memo_slot(mask_of_position_, position, nullptr) = kept_masks_.store({mask, vocabulary_.mask_words}).data();
}

// `after_key`: a key has finished within the token without being recorded, so it could come again unnoticed.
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
  work_ += here.threads.size();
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
    if (is_key && after_key) {
      suspect_all(subtree);
    } else if (thread.recording == Recording::BoundedKey) {
      // This key may be the last one left, and then no separator can follow it.
      suspect_finishers(split);
    } else if (taken_keys != Arena::kNothing) {
      suspect_finishers(splits_->get(subtree, taken_keys));
    }
    for (Id rest : split.exits) collect(parser_.expand(thread.kernel), rest, depth + 1, after_key || is_key);
  }
}

void Masker::allow(const Split& split) {
  if (split.dense) dense_.push_back(split.dense);
  if (!split.sparse.empty()) sparse_.push_back(split.sparse);
  if (!split.ending.empty()) sparse_.push_back(split.ending);
}

void Masker::suspect_finishers(const Split& split) {
  suspects_.insert(suspects_.end(), split.ending.begin(), split.ending.end());
  for (Id subtree : split.exits) suspect_all(subtree);
}

void Masker::suspect_all(Id subtree) {
  for (const Suffix& suffix : splits_->past(subtree)) suspects_.push_back(suffix.token);
}

void Masker::write_allowed() {
  const size_t words = vocabulary_.mask_words;
  uint32_t* const mask = mask_;
  sort_unique(dense_);
  work_ += kWorkPerDenseSet * dense_.size();
  if (dense_.empty()) {
    std::fill_n(mask, words, 0u);
  } else {
    std::copy_n(dense_[0], words, mask);
  }
  for (size_t set = 1; set < dense_.size(); ++set) {
    const uint32_t* const bits = dense_[set];
    for (size_t word = 0; word < words; ++word) mask[word] |= bits[word];
  }
  for (Ids tokens : sparse_) {
    for (Id token : tokens) set_bit(mask, token);
  }
  for (Id token : walked_) set_bit(mask, token);
}

void Masker::recheck_suspects(Id position) {
  for (Id token : suspects_) {
    if (!test_bit(mask_, token)) continue;
    const std::string& bytes = vocabulary_.tokens[token];
    parser_.load(position, scratch(0));
    if (parser_.advance(scratch(0), bytes) < bytes.size()) clear_bit(mask_, token);
  }
}

// Steps the position in `scratch(depth)` through the subtree, and notes the tokens below `node` that survive.
void Masker::walk(const Trie& trie, Id node, size_t depth) {
  Position& next = scratch(depth + 1);
  for (Id child = trie.nodes[node].children; child < trie.nodes[node].children_end; ++child) {
    ++work_;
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
