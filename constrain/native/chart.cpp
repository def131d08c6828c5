#include "chart.hpp"

namespace constrain {

Item Chart::with_key_taken(Item item, Id text) {
  std::string key;
  for (; text != 0; text = texts[text - 1].first) key += static_cast<char>(texts[text - 1].second);
  std::ranges::reverse(key);
  Frame frame = frames[item.frame];
  frame.state = progresses.intern(members_of(frame).with_key_taken(arena, progresses[frame.state], key));
  item.frame = frames.intern(frame);
  return item;
}

Id Chart::add_row(std::span<const Waiter> waiters, Id prediction) {
  words_.assign({prediction});
  for (const auto& [rule, item] : waiters)
    words_.insert(words_.end(), {rule, item.frame, item.origin, item.history});
  return rows_.intern(words_);
}

}  // namespace constrain
