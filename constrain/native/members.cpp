#include "members.hpp"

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

// In a fixed order, nothing can come before a named member that is owed.
Id Members::end_of_candidates(Ids progress) const {
  const Id first_owed = ordered_ ? next_bit(owed(progress), 0, named_count_) : named_count_;
  return is_named(first_owed) ? first_owed + 1 : size32(members);
}

// Whether the list can still be closed after this open member.
bool Members::may_come(Ids progress, Id member) const {
  if (!is_restricted()) return true;
  // In a fixed order it gives up the open members before it, so it must not need any of them.
  const auto is_given_up = [&](Id need) {
    return ordered_ && need < member && test_bit(open(progress), need);
  };
  return std::ranges::none_of(members[member].needs, is_given_up) &&
         counts_can_be_met(after(progress, member));
}

void Members::for_each_next(Arena& arena, Ids progress, const std::function<bool(Id, Id)>& found,
                            bool skip_named) const {
  const Id end = end_of_candidates(progress), taken = progress[kTakenKeys];
  for (Id member = skip_named ? named_count_ : 0; (member = next_bit(open(progress), member, end)) < end;
       ++member) {
    if (!may_come(progress, member)) continue;
    Id key = members[member].key;
    if (!is_named(member))
      key = arena.is_open_ended(key) ? arena.except_words(key, taken) : arena.minus(key, taken);
    if (arena.is_live(key) && !found(member, key)) return;
  }
}

void Members::for_each_nearest(Arena& arena, Ids progress, const std::function<bool(Id, Id)>& found) const {
  const Id first_owed = next_bit(owed(progress), 0, named_count_);
  if (is_named(first_owed) && progress[kCount] + count_bits(owed(progress)) >= low_) {
    found(first_owed, members[first_owed].key);
  } else {
    for_each_next(arena, progress, found);
  }
}

Id Members::union_of_next_keys(Arena& arena, Ids progress) const {
  // Fewer are quicker as literals, whose splits are known from other objects.
  constexpr size_t kManyKeys = 64;
  const Id end = std::min(end_of_candidates(progress), named_count_);
  if (end < kManyKeys) return kNone;
  std::vector<uint32_t> next(words_);
  std::copy_n(open(progress), (end + 31) / 32, next.begin());
  if (end % 32) next[end / 32] &= (1u << (end % 32)) - 1;
  for (Id member = 0; is_restricted() && (member = next_bit(next.data(), member, end)) < end; ++member) {
    if (!may_come(progress, member)) clear_bit(next.data(), member);
  }
  if (count_bits(next.data()) < kManyKeys) return kNone;
  if (!tree_) {
    std::vector<Id> keys;
    for (Id member = 0; member < named_count_; ++member) keys.push_back(members[member].key);
    tree_ = std::make_unique<KeyTree>(arena, keys);
    tree_is_usable_ = tree_->is_unambiguous() && !std::ranges::count(keys, Arena::kEpsilon);
  }
  return tree_is_usable_ ? tree_->union_of(arena, next) : kNone;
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

uint32_t Members::shortest_rest(Arena& arena, Ids progress, const std::vector<uint32_t>& lengths,
                                OwedLength& known) const {
  arena.poll();
  const auto length_of = [&](Id member) {
    return add_lengths(arena.distance(members[member].key), lengths[members[member].value]);
  };
  known.members.resize(words_);
  for_each_difference(known.members, {owed(progress), words_}, [&](Id member) {
    known.bytes =
        test_bit(owed(progress), member) ? known.bytes + length_of(member) : known.bytes - length_of(member);
  });
  std::copy_n(owed(progress), words_, known.members.begin());
  auto total = static_cast<uint32_t>(std::min<uint64_t>(known.bytes, kUnbounded - 1));
  uint32_t count = progress[kCount] + count_bits(owed(progress));

  // The shortest other members make up the minimum.
  std::vector<IdPair> fillers;
  for (Id member = 0; count < low_ && member < members.size(); ++member) {
    if (test_bit(open(progress), member) && (!test_bit(owed(progress), member) || !is_named(member)))
      fillers.push_back({length_of(member), member});
  }
  std::ranges::sort(fillers);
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
