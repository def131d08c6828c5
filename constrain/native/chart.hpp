// What the parser interns: frames, rows, and the closures that are the same wherever they occur.
//
// An item is a continuation (a chain of frames: what is left of one rule) and an origin (the row of items
// that wait for that rule). Both are interned and hold no offsets, so a list comes back to the same items
// after each element.
#pragma once

#include "grammar.hpp"

namespace constrain {

struct Frame {
  enum class Step : uint32_t {
    Return,
    InSequence,
    InRepeat,
    BetweenMembers,
    BeforeOpener,
    BeforeKey,
    AfterKey,
    Bundle  // Stands for several frames that wait for one terminal and have one origin.
  };

  Step step;
  Id part;          // For Return, the rule, or kNone at the end of the grammar. For Bundle, its list.
  Id next = kNone;  // The frame to resume afterwards.
  Id state = 0;     // The next child, the count so far, or the members' progress.
  Id member = 0;    // kNone until a NamedKey has ended.
};

struct Item {
  Id frame, origin;
  Id history = 0;  // The marks passed since the rule began; always 0 unless a derivation is wanted.
  auto operator<=>(const Item&) const = default;
};

// Why a terminal's text is kept: it is a key that must not repeat, perhaps the last one that its member has
// left, or it says which named member this is.
enum class Recording : uint32_t { No, Key, LastKey, NamedKey };

// An item waits for a terminal, an event or a rule.
struct Scan {
  Id pattern;
  Recording recording;
  Item item;
  Id text = 0;
  bool is_begun = false;  // Only a derivation keeps scans that have taken bytes.

  std::pair<Id, Recording> terminal() const { return {pattern, recording}; }
};
struct Event {
  Id id;
  Item item;
};
struct Waiter {
  Id rule;
  Item item;
  auto operator<=>(const Waiter&) const = default;
};

// The closure of some rules or of a bundle, with its one origin left open. In a large grammar this is most of
// the work.
struct Expansion {
  std::vector<Scan> scans;  // Bundled.
  std::vector<Event> events;
  std::vector<Waiter> waiters;  // Sorted.
  std::vector<Id> finished;     // The rules that end without a byte.
};

struct Chart {
  // Origins that are not yet known: the row that is being built, and that of a bundle being expanded.
  static constexpr Id kThisRow = kNone;
  static constexpr Id kOuterRow = kNone - 1;
  static constexpr Id kEveryRule = kNone;

  Chart(Arena& shared_arena, Grammar& parsed) : arena(shared_arena), grammar(parsed) {}

  Item start() { return {frames.intern({Frame::Step::Return, kNone}), 0}; }
  const Members& members_of(const Frame& frame) const {
    return grammar.member_lists[grammar.parts[frame.part].detail];
  }
  // The text of a key is kept as a chain of (text so far, byte); 0 is the empty text.
  Id extend_text(Id text, uint8_t byte) { return texts.intern({text, byte}) + 1; }
  std::string spelled(Id text) const;
  // The item after a recorded key, now that its text is known.
  Item with_key_taken(Item item, Id text);

  // What is left of a terminal that begins beside a lazy one, which wins as soon as it matches.
  Id yielding_to(Id trigger, Id pattern);

  // A row holds these waiters and those of a prediction, which may be kNone.
  Id add_row(std::span<const Waiter> waiters, Id prediction);
  // From the last to the first, with their origins resolved.
  template <class Visit>
  void for_each_waiter(Id row, Id rule, Visit visit) const;
  // Items with the same frame and shape have the same future.
  Id shape_of(Id origin) const { return origin < shape_of_row.size() ? shape_of_row[origin] : origin; }

  size_t bytes() const {
    return frames.bytes() + rows_.bytes() + progresses.bytes() + texts.bytes() + expansion_bytes;
  }

  Arena& arena;
  Grammar& grammar;
  Interner<Frame> frames;
  ListInterner progresses;
  Interner<IdPair> texts;

  // In a derivation, rows that differ only in their histories share a shape.
  ListInterner shapes;
  std::vector<Id> shape_of_row;

  // By their lists of rules, and of frames.
  ListInterner predicted_rules, bundled_frames;
  std::deque<std::optional<Expansion>> predictions, bundles;
  size_t expansion_bytes = 0;

 private:
  static constexpr size_t kWaiterWords = sizeof(Waiter) / sizeof(Id);

  ListInterner rows_;
  std::vector<Id> words_;
};

template <class Visit>
void Chart::for_each_waiter(Id row, Id rule, Visit visit) const {
  const Ids words = rows_[row];
  const auto resolved = [&](Waiter waiter) {
    if (waiter.item.origin == kThisRow) waiter.item.origin = row;
    visit(waiter);
  };
  if (words[0] != kNone) {
    std::span<const Waiter> predicted = predictions[words[0]]->waiters;
    if (rule != kEveryRule) predicted = std::ranges::equal_range(predicted, rule, {}, &Waiter::rule);
    std::for_each(predicted.rbegin(), predicted.rend(), resolved);
  }
  for (size_t end = words.size(); end > 1; end -= kWaiterWords) {
    const Id* own = &words[end - kWaiterWords];
    if (rule == kEveryRule || own[0] == rule) resolved({own[0], {own[1], own[2], own[3]}});
  }
}

}  // namespace constrain
