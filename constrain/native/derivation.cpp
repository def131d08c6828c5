#include "derivation.hpp"

namespace constrain {

Derivation::Derivation(Arena& arena, Grammar& grammar)
    : chart_(arena, grammar), closure_(chart_, histories_) {
  closure_.add_start();
  settle();
}

// Makes the closure's scans the runners of this offset. Of those with the same future, the first wins.
void Derivation::settle() {
  closure_.seal();
  if (chart_.bytes() > chart_.arena.limits.grammar_bytes)
    throw LimitExceeded("grammar_bytes", "the memory of the captures' parse");
  runners_.clear();
  futures_.clear();
  for (const Scan& scan : closure_.scans) {
    if (futures_.insert({scan.pattern, scan.text, scan.item.frame, chart_.shape_of(scan.item.origin)}).second)
      runners_.push_back(scan);
  }
}

void Derivation::take_byte(uint8_t byte) {
  ++histories_.offset;
  closure_.reset();
  for (Scan scan : runners_) {
    scan.pattern = chart_.arena.step(scan.pattern, byte);
    if (scan.pattern == Arena::kNothing) continue;
    scan.is_begun = true;
    const bool is_key = scan.recording != Recording::No;
    if (is_key) scan.text = chart_.extend_text(scan.text, byte);
    if (scan.pattern != Arena::kEpsilon) closure_.scans.push_back(scan);
    if (chart_.arena.nullable(scan.pattern))
      closure_.add(is_key ? chart_.with_key_taken(scan.item, scan.text) : scan.item);
  }
  settle();
}

void Derivation::take_event(Id id) {
  if (id & kSpecialToken) ++histories_.offset;
  const std::vector<Event> events = std::move(closure_.events);
  closure_.reset();
  for (const Event& event : events) {
    if (event.id == id) closure_.add(event.item);
  }
  settle();
}

// An item's history covers its own rule; the rest is with the items that wait for it.
Id Derivation::whole_history(Item item) {
  for (Id history = item.history;;) {
    Frame frame = chart_.frames[item.frame];
    while (frame.step != Frame::Step::Return) frame = chart_.frames[frame.next];
    if (frame.part == kNone) return history;
    // The waiter that comes first has the priority, and is visited last.
    chart_.for_each_waiter(item.origin, frame.part, [&](Waiter waiter) { item = waiter.item; });
    history = histories_.join(item.history, history);
  }
}

std::vector<IdPair> Derivation::marks_and_offsets() {
  if (closure_.accepted != kNone) return histories_.marks_and_offsets(closure_.accepted);
  if (!runners_.empty()) return histories_.marks_and_offsets(whole_history(runners_[0].item));
  for (const Event& event : closure_.events) {
    if (event.id & kSpecialToken) return histories_.marks_and_offsets(whole_history(event.item));
  }
  return {};
}

}  // namespace constrain
