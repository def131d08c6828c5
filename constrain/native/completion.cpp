// The distance to the end is computed from the grammar, and each move is the first that shortens it. The
// distance is exact except for keys that must not repeat: once the shortest is used, the next is longer.
#include "completion.hpp"

namespace constrain {
namespace {

using Step = Frame::Step;

class Distances {
 public:
  explicit Distances(Parser& parser)
      : parser_(parser), chart_(parser.chart), lengths_(chart_.grammar.lengths(chart_.arena)) {}

  // From the end of a kernel's terminals.
  uint32_t after(Id kernel) {
    uint32_t best = kUnbounded;
    parser_.for_each_item(kernel, [&](Item item) { best = std::min(best, of_item(item)); });
    return best;
  }

  // Calls `visit` with each pattern that the thread may go on with, and the distance from its end.
  template <class Visit>
  void for_each_way(const Thread& thread, Visit visit) {
    if (thread.recording != Recording::NamedKey) return visit(thread.state, after(thread.kernel));
    const std::string begun = chart_.spelled(thread.text);
    parser_.for_each_item(thread.kernel, [&](Item item) {
      Frame frame = chart_.frames[item.frame];
      const Members& list = chart_.members_of(frame);
      const auto visit_member = [&](Id member, Id key) {
        if (!list.is_named(member) || !list.tree().key(member).starts_with(begun)) return true;
        frame.member = member;
        visit(begun.empty() ? key : chart_.arena.literal(list.tree().key(member).substr(begun.size())),
              of_item({chart_.frames.intern(frame), item.origin}));
        return true;
      };
      const Ids progress = chart_.progresses[frame.state];
      begun.empty() ? list.for_each_nearest(chart_.arena, progress, visit_member)
                    : list.for_each_next(chart_.arena, progress, visit_member);
    });
  }

 private:
  // The bytes up to the end of the frame's rule, and that rule.
  IdPair of_frames(Id first) {
    if (memo_slot(frames_, first, {kNone, kNone}).first != kNone) return frames_[first];
    uint32_t length = 0;
    Frame frame = chart_.frames[first];
    for (; frame.step != Step::Return; frame = chart_.frames[frame.next])
      length = add_lengths(length, of_frame(frame));
    return frames_[first] = {length, frame.part};
  }

  uint32_t of_frame(const Frame& frame) {
    const Part& part = chart_.grammar.parts[frame.part];
    uint32_t length = 0;
    if (frame.step == Step::InSequence) {
      for (size_t at = frame.state; at < part.children.size(); ++at)
        length = add_lengths(length, lengths_[part.children[at]]);
      return length;
    }
    if (frame.step == Step::InRepeat) {
      return add_lengths(0, lengths_[part.children[0]], part.low - std::min(part.low, frame.state));
    }
    const Members& list = chart_.members_of(frame);
    const Ids progress = chart_.progresses[frame.state];
    OwedLength& owed = memo_slot(owed_lengths_, part.detail, {});
    const auto after_key = [&](Id member) {
      const uint32_t rest = list.shortest_rest(chart_.arena, list.after(progress, member), lengths_, owed);
      return add_lengths(lengths_[list.members[member].value], rest);
    };
    if (frame.step == Step::BetweenMembers) return list.shortest_rest(chart_.arena, progress, lengths_, owed);
    if (frame.step == Step::AfterKey) return after_key(frame.member);
    length = kUnbounded;
    list.for_each_nearest(chart_.arena, progress, [&](Id member, Id key) {
      length = std::min(length, add_lengths(chart_.arena.distance(key), after_key(member)));
      return true;
    });
    return frame.step == Step::BeforeOpener ? add_lengths(length, lengths_[list.opener]) : length;
  }

  uint32_t of_item(Item item) {
    if (const Frame bundle = chart_.frames[item.frame]; bundle.step == Step::Bundle) {
      uint32_t best = kUnbounded;
      for (Id frame : chart_.bundled_frames[bundle.part])
        best = std::min(best, of_item({frame, item.origin}));
      return best;
    }
    const auto [length, rule] = of_frames(item.frame);
    if (rule == kNone) return length;
    measure_row(item.origin);
    return add_lengths(length, after_rule(item.origin, rule));
  }

  uint32_t& after_rule(Id row, Id rule) {
    return memo_slot(after_rules_, row_rules_.intern({row, rule}), kUnbounded);
  }

  // Rows nest as deeply as the text does, so the ancestors are measured first from a list, not by recursion.
  void measure_row(Id last) {
    std::vector<Id> rows;
    if (measured_.insert(last).second) rows.push_back(last);
    for (size_t at = 0; at < rows.size(); ++at) {
      chart_.for_each_waiter(rows[at], Chart::kEveryRule, [&](Waiter waiter) {
        const bool returns_to_a_rule = of_frames(waiter.item.frame).second != kNone;
        if (returns_to_a_rule && measured_.insert(waiter.item.origin).second)
          rows.push_back(waiter.item.origin);
      });
    }
    std::ranges::sort(rows);  // A row is interned after its origins.
    for (Id row : rows) {
      while (relax_row(row)) {
      }
    }
  }

  bool relax_row(Id row) {
    bool improved = false;
    chart_.for_each_waiter(row, Chart::kEveryRule, [&](Waiter waiter) {
      auto [length, outer_rule] = of_frames(waiter.item.frame);
      if (outer_rule != kNone) length = add_lengths(length, after_rule(waiter.item.origin, outer_rule));
      uint32_t& known = after_rule(row, waiter.rule);
      improved = improved || length < known;
      known = std::min(known, length);
    });
    return improved;
  }

  Parser& parser_;
  Chart& chart_;
  const std::vector<uint32_t>& lengths_;
  std::vector<IdPair> frames_;
  Interner<Id> measured_;
  Interner<IdPair> row_rules_;
  std::vector<uint32_t> after_rules_;
  std::vector<OwedLength> owed_lengths_;  // By list of members.
};

// The special token that is nearest to an end, or else kNone, with the states that are in `nearest`.
Id find_nearest(Arena& arena, Distances& distances, const Position& position, std::vector<Id>& nearest) {
  uint32_t best = kUnbounded;
  nearest.clear();
  for (const Thread& thread : position.threads) {
    distances.for_each_way(thread, [&](Id state, uint32_t after) {
      // A terminal that can finish has its successors beside it, and they are nearer.
      if (arena.nullable(state)) return;
      const uint32_t distance = add_lengths(arena.distance(state), after);
      if (distance < best) nearest.clear();
      best = std::min(best, distance);
      if (distance == best) nearest.push_back(state);
    });
  }
  IdPair special{best, kNone};
  for (const auto [event, kernel] : position.events) {
    if (event & kSpecialToken) special = std::min(special, {add_lengths(1, distances.after(kernel)), event});
  }
  return special.second;
}

// The byte that brings one of these states nearer, or kNone. Only the states that it brings nearer are kept,
// and none once one has finished.
Id step_nearest(Arena& arena, std::vector<Id>& nearest) {
  std::vector<Id> stepped;
  for (uint8_t byte : kPreferredBytes) {
    for (Id state : nearest) {
      if (arena.is_nearer(state, byte)) stepped.push_back(arena.step(state, byte));
    }
    if (stepped.empty()) continue;
    nearest = std::move(stepped);
    if (std::ranges::any_of(nearest, [&](Id state) { return arena.nullable(state); })) nearest.clear();
    return byte;
  }
  return kNone;
}

}  // namespace

std::vector<Id> find_completion(Parser& parser, Id start) {
  Arena& arena = parser.chart.arena;
  Distances distances(parser);
  std::vector<Id> moves, nearest;
  Position here, next;
  for (parser.load(start, here); !here.can_end; std::swap(here, next)) {
    if (moves.size() > arena.limits.search_states)
      throw LimitExceeded("search_states", "the shortest ending");
    Id move = nearest.empty() ? find_nearest(arena, distances, here, nearest) : kNone;
    if (move == kNone) move = step_nearest(arena, nearest);
    if (move == kNone) throw std::invalid_argument("too few distinct keys are left to finish this text");
    if (move & kSpecialToken) {
      nearest.clear();
      parser.take_event(here, move, next);
    } else {
      parser.advance(here, static_cast<uint8_t>(move), next);
    }
    moves.push_back(move);
  }
  return moves;
}

}  // namespace constrain
