// Earley's closure: from the items that a byte has just completed, everything that can come next.
//
// A rule in tail position takes over its caller's frame and origin, which makes right recursion a loop.
#pragma once

#include "chart.hpp"

namespace constrain {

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
  explicit Closure(Chart& chart) : Closure(chart, nullptr, true) {}
  // Keeps histories, and the order of priority.
  Closure(Chart& chart, Histories& histories) : Closure(chart, &histories, false) {}

  void reset();
  // Each of these appends to the results, earlier alternatives first.
  void add_start();
  void add(Item item);
  // Interns the row and puts its id into the results, and has the new scans yield to lazy terminals.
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

  Closure(Chart& chart, Histories* histories, bool reuses_expansions)
      : chart_(chart), histories_(histories), reuses_expansions_(reuses_expansions) {}

  Id prediction_of(Ids rules);
  const Expansion& expansion_of(Id bundle);
  Expansion to_expansion() &&;
  Id add_prediction();
  void resume_bundle(Id bundle, Id origin);
  void add_row();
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
  void resume_waiter(Waiter waiter, Id inner_history);
  void continue_sequence(Id part, uint32_t index, Item after);
  void continue_repeat(Id part, uint32_t count, Item after);
  void continue_members(Frame frame, Item after);
  void scan_keys(Frame after_key, Item after);
  void scan(Id pattern, Recording recording, Item item);

  Chart& chart_;
  Histories* histories_;
  bool reuses_expansions_;
  std::vector<Task> tasks_;
  Interner<TaskKey> done_, repeats_;
  std::vector<uint32_t> least_counts_;
  std::vector<Waiter> waiters_;
  std::vector<IdPair> finished_;  // The rules that began in a row not yet known, with their histories.
  std::vector<Id> words_;
};

}  // namespace constrain
