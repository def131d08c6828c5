// Earley's closure: from the items that a byte has just completed, everything that can come next.
//
// An item is a continuation (a chain of frames: what is left of one rule) and an origin (the row of items
// that wait for that rule). Both are interned and hold no offsets, so a list comes back to the same items
// after each element. A rule in tail position takes over its caller's frame and origin, which makes right
// recursion a loop.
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
    AfterKey
  };

  Step step;
  Id part;          // For Return, the rule; kNone at the end of the whole grammar.
  Id next = kNone;  // The frame to resume afterwards.
  Id state = 0;     // The next child, the count so far, or the members' progress.
  Id member = 0;
};

// How a terminal's text is kept. Only the keys that must not repeat are.
enum class Recording : uint32_t { No, OpenEndedKey, BoundedKey };

struct Item {
  Id frame, origin;
  Id history = 0;  // The marks passed since the rule began; always 0 unless a derivation is wanted.
};

// What closures intern. A row is a list of (rule, frame, origin, history).
struct Chart {
  static constexpr Id kThisRow = kNone;

  Chart(Arena& shared_arena, Grammar& parsed) : arena(shared_arena), grammar(parsed) {}

  Item start() { return {frames.intern({Frame::Step::Return, kNone}), 0}; }
  const Members& members_of(const Frame& frame) const {
    return grammar.member_lists[grammar.parts[frame.part].detail];
  }
  // The text of a key is kept as a chain of (text so far, byte); 0 is the empty text.
  Id extend_text(Id text, uint8_t byte) { return texts.intern({text, byte}) + 1; }
  // Items with the same frame and shape have the same future.
  Id shape_of(Id origin) const { return origin < shape_of_row.size() ? shape_of_row[origin] : origin; }
  // The item after a key that must not repeat, now that its text is known.
  Item with_key_taken(Item item, Id text);
  size_t bytes() const { return frames.bytes() + rows.bytes() + progresses.bytes() + texts.bytes(); }

  Arena& arena;
  Grammar& grammar;
  Interner<Frame> frames;
  ListInterner rows, progresses;
  // In a derivation, rows that differ only in their histories share a shape.
  ListInterner shapes;
  std::vector<Id> shape_of_row;
  Interner<IdPair> texts;
};

// The marks that derivations have passed, as a tree whose leaves are in the order of the text.
class Histories {
 public:
  Id passing(Id history, Id mark) { return join(history, add({kNone, mark, offset})); }
  Id join(Id first, Id second) {
    return first == 0 || second == 0 ? first + second : add({first, second, 0});
  }
  std::vector<IdPair> marks_and_offsets(Id history) const;

  uint32_t offset = 0;

 private:
  struct Node {
    Id first, second;
    uint32_t offset;
  };
  Id add(Node node) {
    nodes_.push_back(node);
    return size32(nodes_) - 1;
  }
  std::vector<Node> nodes_{{}};
};

class Closure {
 public:
  struct Scan {
    Id pattern;
    Recording recording;
    Item item;
    Id text = 0;
  };
  struct Event {
    Id id;
    Item item;
  };

  explicit Closure(Chart& chart) : Closure(chart, nullptr, true) {}
  // Keeps histories, and the order of priority.
  Closure(Chart& chart, Histories& histories) : Closure(chart, &histories, false) {}

  void reset();
  // Each of these appends to the results, earlier alternatives first.
  void add_start();
  void add(Item item);
  // Interns the row, and puts its id into the results.
  void seal();

  std::vector<Scan> scans;
  std::vector<Event> events;
  Id accepted = kNone;  // The history of the first item that reached the end of the grammar.

 private:
  // Enter `part` and then go on with the item; with no part, just go on.
  struct Task {
    Id part;
    Item item;
  };
  struct TaskKey {
    Id part, frame, origin;
  };
  struct Waiter {
    Id rule, frame, origin, history;
    auto operator<=>(const Waiter&) const = default;
  };

  // What calling some rules adds to a row. It is the same wherever they are called, and is most of the work.
  struct Prediction {
    std::vector<Waiter> waiters;
    std::vector<Scan> scans;
    std::vector<Event> events;
    std::vector<IdPair> matched_empty;
  };

  Closure(Chart& chart, Histories* histories, bool reuses_predictions)
      : chart_(chart), histories_(histories), reuses_predictions_(reuses_predictions) {}

  const Prediction& prediction_of(Ids rules);
  void add_prediction();
  void add_shape();
  bool is_new_least_count(Id part, uint32_t count, Item after);
  void predict(Id rule) { push(rule, {0, Chart::kThisRow}, {Frame::Step::Return, rule}); }
  void run();
  void push(Id part, Item item) { tasks_.push_back({part, item}); }
  void push(Id part, Item item, const Frame& frame);
  void call(Id rule, Item item);
  void enter(Id part, Item item);
  void resume(Item item);
  void complete(Id rule, Item item);
  void resume_waiter(const Waiter& waiter, Id inner_history);
  void continue_sequence(Id part, uint32_t index, Item after);
  void continue_repeat(Id part, uint32_t count, Item after);
  void continue_members(Frame frame, Item after);
  void scan(Id pattern, Recording recording, Item item);

  Chart& chart_;
  Histories* histories_;
  bool reuses_predictions_;
  ListInterner predicted_rules_;
  std::deque<std::optional<Prediction>> predictions_;
  std::vector<Task> tasks_;
  Interner<TaskKey> done_, repeats_;
  std::vector<uint32_t> least_counts_;
  std::vector<Waiter> waiters_;
  std::vector<IdPair> matched_empty_;  // Rules, with their histories.
  std::vector<Id> row_;
};

}  // namespace constrain
