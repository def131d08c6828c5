// A context-free grammar as a graph of parts, whose leaves are the arena's patterns. Part 0 is the start.
//
// Invariant, once finished: the parser enters only parts that match some text, so it never runs into a dead
// end.
#pragma once

#include "members.hpp"

namespace constrain {

// A move that takes no bytes: a mark that the parser passes, or a special token that it waits for.
inline constexpr Id kSpecialToken = 1u << 31;
// A mark that says that a lazy terminal is expected; the rest of its id is the pattern that ends it.
inline constexpr Id kTrigger = 1u << 30;

inline bool is_trigger(Id event) { return (event & (kSpecialToken | kTrigger)) == kTrigger; }

struct Part {
  enum class Kind : uint8_t { Terminal, Event, Sequence, Choice, Repeat, Members };

  Kind kind;
  std::vector<Id> children = {};
  Id detail = 0;               // Terminal: its pattern. Event: its id. Members: its index.
  uint32_t low = 0, high = 0;  // Repeat: its counts.
  bool is_rule = false;        // Used in several places, so it is called, not expanded in place.
};

class Grammar {
 public:
  // Parts are added in the order of their ids, and may refer to ones not yet added.
  void add(Part part) { parts.push_back(std::move(part)); }
  void add(Members list);
  // Prunes what matches nothing. False if that is everything.
  bool finish(Arena& arena);

  bool is_productive(Id part) const { return productive_[part] != kUnbounded; }
  // The bytes in each part's shortest text.
  const std::vector<uint32_t>& lengths(Arena& arena);

  std::vector<Part> parts;
  std::vector<Members> member_lists;
  std::vector<Progress> member_starts;

 private:
  void order_children_first();
  std::vector<uint32_t> measure(Arena& arena, bool exactly) const;
  uint32_t measure_part(Arena& arena, const Part& part, const std::vector<uint32_t>& known,
                        bool exactly) const;

  std::vector<Id> order_;
  bool is_recursive_ = false;
  std::vector<uint32_t> productive_, lengths_;
};

}  // namespace constrain
