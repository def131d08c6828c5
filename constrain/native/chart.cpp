#include "chart.hpp"

namespace constrain {

std::string Chart::spelled(Id text) const {
  std::string key;
  for (; text != 0; text = texts[text - 1].first) key += static_cast<char>(texts[text - 1].second);
  std::ranges::reverse(key);
  return key;
}

Item Chart::with_key_taken(Item item, Id text) {
  Frame frame = frames[item.frame];
  const Members& list = members_of(frame);
  if (frame.member == kNone) {
    frame.member = list.tree().index_of(spelled(text));
  } else {
    frame.state = progresses.intern(list.with_key_taken(arena, progresses[frame.state], spelled(text)));
  }
  item.frame = frames.intern(frame);
  return item;
}

Id Chart::yielding_to(Id trigger, Id pattern) {
  const Id lazy = trigger & ~kTrigger;
  const bool is_lazy_itself = !arena.is_live(arena.minus(pattern, lazy));
  const Id beaten = arena.concat(lazy, arena.repeat(arena.byte_set(~ByteSet()), is_lazy_itself, kUnbounded));
  if (!arena.is_live(arena.all_of({pattern, beaten}))) return pattern;
  const Id rest = arena.minus(pattern, beaten);
  return arena.is_live(rest) ? rest : Arena::kNothing;
}

Id Chart::add_row(std::span<const Waiter> waiters, Id prediction) {
  words_.assign({prediction});
  for (const auto& [rule, item] : waiters)
    words_.insert(words_.end(), {rule, item.frame, item.origin, item.history});
  return rows_.intern(words_);
}

}  // namespace constrain
