// The parser: a set of threads, each inside one terminal, stepped a byte at a time.
//
// When a thread's terminal can finish, its successors join at once and the thread itself stays if it can go
// on, so every way to split the text is kept. Threads in the same automaton state merge, which keeps
// ambiguity polynomial. Closures are memoised, so wherever the grammar is regular the parser runs as a lazy
// DFA.
#pragma once

#include "closure.hpp"

namespace constrain {

struct Thread {
  Id state;
  Recording recording;
  Id text;
  Id kernel;  // The interned items that go on when the terminal finishes.
  auto operator<=>(const Thread&) const = default;
};

// Everything that the parser knows after some text.
struct Position {
  std::vector<Thread> threads;
  std::vector<IdPair> events;  // With their kernels.
  bool can_end = false;

  bool is_dead() const { return threads.empty() && events.empty() && !can_end; }
  void clear() {
    threads.clear();
    events.clear();
    can_end = false;
  }
};

class Parser {
 public:
  Parser(Arena& arena, Grammar& grammar);

  // Positions are interned where they are kept, and plain values where they are only passed through.
  Id start() const { return start_; }
  Id intern(const Position& position);
  void load(Id id, Position& position) const;
  bool can_end(Id id) const { return positions_[id][0]; }

  // Each returns false if the result is dead.
  bool advance(const Position& from, uint8_t byte, Position& to);
  bool take_event(const Position& from, Id event, Position& to);
  // Moves `position` on, and returns how many bytes it could take; it is dead if that is not all.
  size_t advance(Position& position, std::string_view bytes);

  // The position just after the terminals of a kernel have finished. A key that was not recorded may repeat.
  // A NamedKey's kernel must have been given its member.
  Id expand(Id kernel);
  template <class Visit>
  void for_each_item(Id kernel, Visit visit) const {
    const Ids words = kernels_[kernel];
    for (size_t at = 0; at < words.size(); at += 2) visit(Item{words[at], words[at + 1]});
  }

  size_t bytes() const {
    return chart.bytes() + kernels_.bytes() + positions_.bytes() + expansions_.capacity() * 4;
  }

  Chart chart;

 private:
  void append(Id id, Position& position) const;
  void gather(Id kernel);
  Id intern_gathered();
  Id finished_kernel(const Thread& thread);
  void merge_threads(std::vector<Thread>& threads);
  Id intern_closure();

  Closure closure_;
  ListInterner kernels_;  // Sorted (frame, origin) pairs.
  ListInterner positions_;
  std::vector<Id> expansions_;
  Id start_;

  std::vector<IdPair> gathered_;
  std::vector<Id> finished_, words_;
  Position expanded_, stepped_;
};

}  // namespace constrain
