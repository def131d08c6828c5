// Where the marks fell in an accepted text.
//
// Interned positions forget offsets, so the text is parsed once more, with threads kept apart and in order of
// priority, as in a Pike VM: a terminal going on beats its successors, and an earlier alternative beats a
// later one.
#pragma once

#include "closure.hpp"

namespace constrain {

class Derivation {
 public:
  Derivation(Arena& arena, Grammar& grammar);

  void take_byte(uint8_t byte);
  // A mark that was committed to, or a special token, which counts as one byte.
  void take_event(Id event);
  // Those of the best whole parse, or else of the best partial one.
  std::vector<IdPair> marks_and_offsets();

 private:
  void settle();
  Id whole_history(Item item);

  Chart chart_;
  Histories histories_;
  Closure closure_;
  std::vector<Scan> runners_;
  Interner<std::array<Id, 4>> futures_;
};

}  // namespace constrain
