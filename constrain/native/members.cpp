#include "members.hpp"

#include <bit>

namespace constrain {

Members::Members(std::vector<Member> all, uint32_t named_count, Id opener_part, Id separator_part,
                 bool ordered, uint32_t low, uint32_t high)
    : members(std::move(all)),
      opener(opener_part),
      separator(separator_part),
      named_count_(named_count),
      ordered_(ordered),
      low_(low),
      high_(high),
      words_((members.size() + 31) / 32) {
  close_needs();
}

// Makes each member's needs include what those need in turn.
void Members::close_needs() {
  for (Member& member : members) {
    if (member.needs.empty()) continue;
    has_needs_ = true;
    Interner<Id> reached;
    for (Id need : member.needs) reached.intern(need);
    member.needs.clear();
    for (Id at = 0; at < reached.size(); ++at) {
      if (reached[at] >= named_count_) throw std::invalid_argument("a member needs one that does not exist");
      member.needs.push_back(reached[at]);
      for (Id need : members[reached[at]].needs) reached.intern(need);
    }
  }
}

Progress Members::start(Arena& arena, const std::vector<uint32_t>& lengths) const {
  Progress progress(kBitsets + 2 * words_);
  if (members.size() > named_count_) {
    std::vector<Id> names;
    for (Id member = 0; member < named_count_; ++member) names.push_back(members[member].key);
    progress[kTakenKeys] = arena.any_of(std::move(names));
  }
  const auto possible = [&](Id member) {
    const Id key = members[member].key;
    if (lengths[members[member].value] == kUnbounded || lengths[opener] == kUnbounded) return false;
    if (is_named(member)) return key != Arena::kNothing;
    return arena.is_satisfiable(key) &&
           (arena.is_open_ended(key) || arena.is_live(arena.minus(key, progress[kTakenKeys])));
  };
  uint32_t *open_bits = progress.data() + kBitsets, *owed_bits = open_bits + words_;
  for (Id member = 0; member < members.size(); ++member) {
    const bool usable = possible(member) && std::ranges::all_of(members[member].needs, possible);
    if (usable) set_bit(open_bits, member);
    if (!members[member].required) continue;
    if (!usable) return {};
    set_bit(owed_bits, member);
    for (Id need : members[member].needs) set_bit(owed_bits, need);
  }
  if (!counts_can_be_met(progress)) return {};
  bool goes_on = can_close(progress) || !has_needs_;
  if (!goes_on) for_each_next(arena, progress, [&](Id, Id) { return !(goes_on = true); });
  return goes_on ? progress : Progress{};
}

uint32_t Members::count_bits(const uint32_t* bits) const {
  uint32_t count = 0;
  for (size_t word = 0; word < words_; ++word) count += static_cast<uint32_t>(std::popcount(bits[word]));
  return count;
}

bool Members::can_close(Ids progress) const {
  return progress[kCount] >= low_ && count_bits(owed(progress)) == 0;
}

bool Members::counts_can_be_met(Ids progress) const {
  if (low_ > high_ || uint64_t{progress[kCount]} + count_bits(owed(progress)) > high_) return false;
  for (Id other = named_count_; other < members.size(); ++other) {
    if (test_bit(open(progress), other)) return true;
  }
  return uint64_t{progress[kCount]} + count_bits(open(progress)) >= low_;
}

// Taking a member gives up the open ones before it, so it must not need any of them.
bool Members::keeps_order(Ids progress, Id member) const {
  return std::ranges::none_of(members[member].needs,
                              [&](Id need) { return need < member && test_bit(open(progress), need); });
}

void Members::for_each_next(Arena& arena, Ids progress, const std::function<bool(Id, Id)>& found) const {
  const bool counted = low_ > 1 || high_ != kUnbounded;
  for (Id member = 0; member < members.size(); ++member) {
    if (!test_bit(open(progress), member)) continue;
    if ((!ordered_ || keeps_order(progress, member)) &&
        (!counted || counts_can_be_met(after(progress, member)))) {
      Id key = members[member].key;
      if (!is_named(member)) {
        const Id taken = progress[kTakenKeys];
        key = arena.is_open_ended(key) ? arena.except_words(key, taken) : arena.minus(key, taken);
      }
      if (arena.is_live(key) && !found(member, key)) return;
    }
    if (ordered_ && is_named(member) && test_bit(owed(progress), member)) return;
  }
}

KeyTree* Members::tree_for(Arena& arena, Ids named) const {
  // Fewer are quicker as literals, whose splits are known from other objects.
  constexpr size_t kManyKeys = 64;
  if (named.size() < kManyKeys) return nullptr;
  if (!tree_) {
    std::vector<Id> keys;
    for (Id member = 0; member < named_count_; ++member) keys.push_back(members[member].key);
    tree_ = std::make_unique<KeyTree>(arena, keys);
    tree_is_usable_ = tree_->is_unambiguous() && !std::ranges::count(keys, Arena::kEpsilon);
  }
  return tree_is_usable_ ? tree_.get() : nullptr;
}

Progress Members::after(Ids progress, Id member) const {
  Progress next(progress.begin(), progress.end());
  uint32_t *open_bits = next.data() + kBitsets, *owed_bits = open_bits + words_;
  // Past the lower bound, an unbounded count no longer matters; dropping it lets states repeat.
  if (high_ != kUnbounded || next[kCount] < std::max(low_, 1u)) ++next[kCount];
  for (Id need : members[member].needs) {
    if (test_bit(open_bits, need)) set_bit(owed_bits, need);
  }
  clear_bit(owed_bits, member);
  if (!is_named(member)) return next;
  clear_bit(open_bits, member);
  if (!ordered_) return next;

  std::fill_n(open_bits, member / 32, 0u);
  open_bits[member / 32] &= UINT32_MAX << (member % 32);
  const auto skipped = [&](Id need) { return need < member && test_bit(open(progress), need); };
  for (Id later = member + 1; has_needs_ && later < named_count_; ++later) {
    if (std::ranges::any_of(members[later].needs, skipped)) clear_bit(open_bits, later);
  }
  return next;
}

Progress Members::with_key_taken(Arena& arena, Ids progress, std::string_view key) const {
  Progress next(progress.begin(), progress.end());
  next[kTakenKeys] = arena.with_word(next[kTakenKeys], key);
  return next;
}

uint32_t Members::shortest_after(Arena& arena, Ids progress, Id member, const std::vector<uint32_t>& lengths,
                                 uint32_t& owed_length) const {
  const auto length_of = [&](Id each) {
    if (!test_bit(owed(progress), each)) return 0u;
    return add_lengths(add_lengths(lengths[separator], lengths[opener]),
                       add_lengths(arena.distance(members[each].key), lengths[members[each].value]));
  };
  if (owed_length == kNone) {
    owed_length = 0;
    for (Id each = 0; each < members.size(); ++each) owed_length = add_lengths(owed_length, length_of(each));
  }
  const bool may_owe_more =
      !members[member].needs.empty() || progress[kCount] + std::max(count_bits(owed(progress)), 1u) < low_;
  return may_owe_more || owed_length >= kUnbounded - 1
             ? shortest_rest(arena, after(progress, member), lengths)
             : owed_length - length_of(member);
}

uint32_t Members::shortest_rest(Arena& arena, Ids progress, const std::vector<uint32_t>& lengths) const {
  arena.poll();
  uint32_t total = 0, count = progress[kCount];
  std::vector<IdPair> fillers;
  for (Id member = 0; member < members.size(); ++member) {
    if (!test_bit(open(progress), member)) continue;
    const uint32_t length = add_lengths(arena.distance(members[member].key), lengths[members[member].value]);
    const bool is_owed = test_bit(owed(progress), member);
    if (is_owed) total = add_lengths(total, length);
    count += is_owed;
    if (!is_owed || !is_named(member)) fillers.push_back({length, member});
  }
  if (count < low_) std::ranges::sort(fillers);
  for (auto filler = fillers.begin(); count < low_ && filler != fillers.end(); ++filler) {
    const uint32_t times = is_named(filler->second) ? 1 : low_ - count;
    total = add_lengths(total, filler->first, times);
    count += times;
  }
  const uint32_t added = count - progress[kCount];
  total = add_lengths(total, lengths[opener], added);
  return add_lengths(total, lengths[separator], added - (added > 0 && is_empty(progress)));
}

}  // namespace constrain
