// The distance to the end is computed from the grammar, and the search follows it downhill. It is exact but
// for keys that must not repeat; there it is a lower bound, and the search backs up when it must.
#include "completion.hpp"

#include <queue>
#include <tuple>

namespace constrain {
namespace {

using Step = Frame::Step;

class Distances {
 public:
  explicit Distances(Parser& parser)
      : parser_(parser), chart_(parser.chart), lengths_(chart_.grammar.lengths(chart_.arena)) {}

  uint32_t to_end(const Position& position) {
    uint32_t best = position.can_end ? 0 : kUnbounded;
    const auto consider = [&](uint32_t first, Id kernel) {
      parser_.for_each_item(kernel,
                            [&](Item item) { best = std::min(best, add_lengths(first, of_item(item))); });
    };
    for (const Thread& thread : position.threads)
      consider(std::max(chart_.arena.distance(thread.state), 1u), thread.kernel);
    for (const auto [event, kernel] : position.events) {
      if (event & kSpecialToken) consider(1, kernel);
    }
    return best;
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
    const auto after_key = [&](Id member) {
      const uint32_t rest = list.shortest_rest(chart_.arena, list.after(progress, member), lengths_);
      return add_lengths(lengths_[list.members[member].value], rest);
    };
    if (frame.step == Step::BetweenMembers) return list.shortest_rest(chart_.arena, progress, lengths_);
    if (frame.step == Step::AfterKey) return after_key(frame.member);
    length = kUnbounded;
    list.for_each_next(chart_.arena, progress, [&](Id member, Id key) {
      length = std::min(length, add_lengths(chart_.arena.distance(key), after_key(member)));
      return true;
    });
    return frame.step == Step::BeforeOpener ? add_lengths(length, lengths_[list.opener]) : length;
  }

  uint32_t of_item(Item item) {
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
      const Ids waiters = chart_.rows[rows[at]];
      for (size_t word = 0; word < waiters.size(); word += 4) {
        const Id origin = waiters[word + 2];
        if (origin == Chart::kThisRow || of_frames(waiters[word + 1]).second == kNone) continue;
        if (measured_.insert(origin).second) rows.push_back(origin);
      }
    }
    std::ranges::sort(rows);  // A row is interned after its origins.
    for (Id row : rows) {
      while (relax_row(row)) {
      }
    }
  }

  bool relax_row(Id row) {
    bool improved = false;
    const Ids waiters = chart_.rows[row];
    for (size_t word = 0; word < waiters.size(); word += 4) {
      auto [length, outer_rule] = of_frames(waiters[word + 1]);
      const Id origin = waiters[word + 2] == Chart::kThisRow ? row : waiters[word + 2];
      if (outer_rule != kNone) length = add_lengths(length, after_rule(origin, outer_rule));
      uint32_t& known = after_rule(row, waiters[word]);
      improved = improved || length < known;
      known = std::min(known, length);
    }
    return improved;
  }

  Parser& parser_;
  Chart& chart_;
  const std::vector<uint32_t>& lengths_;
  std::vector<IdPair> frames_;
  Interner<Id> measured_;
  Interner<IdPair> row_rules_;
  std::vector<uint32_t> after_rules_;
};

// Where any byte would do, filler should be readable: letters, then digits, then the rest.
std::vector<Id> moves_from(Arena& arena, const Position& position) {
  ByteSet bytes;
  for (const Thread& thread : position.threads) bytes |= arena.next_bytes(thread.state);
  std::vector<Id> moves;
  for (const auto& [low, high] :
       {std::pair<Id, Id>{'a', 'z'}, {'0', '9'}, {'A', 'Z'}, {'!', 255}, {0, ' '}}) {
    for (Id byte = low; byte <= high; ++byte) {
      if (bytes[byte]) moves.push_back(byte);
      bytes.reset(byte);
    }
  }
  for (const auto [event, kernel] : position.events) {
    if (event & kSpecialToken) moves.push_back(event);
  }
  return moves;
}

}  // namespace

std::vector<Id> find_completion(Parser& parser, Id start) {
  struct Visit {
    Id parent, move;
    size_t moves_tried = 0;
  };
  Distances distances(parser);
  Position here, next;
  parser.load(start, here);
  Interner<Id> positions;
  std::vector<Visit> visits{{kNone, kNone}};
  std::priority_queue<IdPair, std::vector<IdPair>, std::greater<>> queue;  // Distance, visit.
  queue.push({distances.to_end(here), positions.intern(start)});

  while (!queue.empty()) {
    const auto [distance, at] = queue.top();
    parser.load(positions[at], here);
    if (here.can_end) {
      std::vector<Id> path;
      for (Id on_path = at; on_path != 0; on_path = visits[on_path].parent)
        path.push_back(visits[on_path].move);
      return {path.rbegin(), path.rend()};
    }
    if (visits.size() > parser.chart.arena.limits.search_states) {
      throw LimitExceeded("search_states", "the search for a shortest ending");
    }
    // The other moves are tried only if the first that leads downhill fails.
    const std::vector<Id> moves = moves_from(parser.chart.arena, here);
    while (queue.top().second == at && visits[at].moves_tried < moves.size()) {
      const Id move = moves[visits[at].moves_tried++];
      const bool alive = move & kSpecialToken ? parser.take_event(here, move, next)
                                              : parser.advance(here, static_cast<uint8_t>(move), next);
      if (!alive) continue;
      if (const auto [visit, is_new] = positions.insert(parser.intern(next)); is_new) {
        visits.push_back({at, move});
        queue.push({distances.to_end(next), visit});
      }
    }
    if (queue.top().second == at) queue.pop();
  }
  throw std::invalid_argument("too few distinct keys are left to finish this text");
}

}  // namespace constrain
