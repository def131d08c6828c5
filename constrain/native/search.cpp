// Searches through the states of a pattern, each within `limits.search_states`.
#include <queue>
#include <tuple>

#include "arena.hpp"

namespace constrain {
namespace {

template <class Entry>
using MinQueue = std::priority_queue<Entry, std::vector<Entry>, std::greater<>>;

// A search in mid-text may take this many times the steps that are allowed when its grammar is built.
constexpr size_t kHeadroom = 16;

}  // namespace

// The states that one search has reached. Searches within it draw on the same budget.
class Arena::Search {
 public:
  struct Visit {
    Id state, parent;
    uint32_t cost;
    Id earlier_alike = kNone;
    uint32_t tried = 0;
    std::vector<Id> branches = {};
  };

  explicit Search(Arena& arena, size_t headroom = kHeadroom) : arena_(arena) {
    if (arena.open_searches_++ == 0)
      arena.search_steps_left_ = headroom * std::min(arena.limits.search_states, SIZE_MAX / headroom);
  }
  ~Search() { --arena_.open_searches_; }
  Search(const Search&) = delete;

  void spend() {
    arena_.poll();
    if (arena_.search_steps_left_ == 0)
      throw LimitExceeded("search_states", "the states of an intersection or difference of patterns");
    --arena_.search_steps_left_;
  }

  // The next successor of a visit and its cost, or kNone. One at a time, since the first is often all that is
  // needed. A state with branches has those for its successors, at no cost.
  IdPair successor(Id at) {
    Visit& visit = visits[at];
    if (visit.tried == 0) visit.branches = arena_.branches(visit.state);
    spend();
    if (!visit.branches.empty())
      return {visit.tried < visit.branches.size() ? visit.branches[visit.tried++] : kNone, visit.cost};
    const std::vector<uint8_t>& bytes = arena_.distinct_bytes(visit.state, visit.state);
    return {visit.tried < bytes.size() ? arena_.derive(visit.state, bytes[visit.tried++]) : kNone,
            visit.cost + 1};
  }

  // False if the state, or one that includes it, was reached before at no greater cost.
  bool add(Id state, Id parent, uint32_t cost) {
    constexpr size_t kMostCompared = 32;
    uint32_t& least = memo_slot(least_costs_, states_.intern(state), kUnbounded);
    if (least <= cost) return false;
    least = cost;
    Visit visit{state, parent, cost};
    if (const Profile profile = arena_.profiles_[state]; profile.counts) {
      Id& latest = memo_slot(latest_alike_, kinds_.intern({profile.outline, profile.counts}), kNone);
      Id other = latest;
      for (size_t compared = 0; other != kNone && compared < kMostCompared; ++compared) {
        if (visits[other].cost <= cost && arena_.includes(visits[other].state, state)) return false;
        other = visits[other].earlier_alike;
      }
      visit.earlier_alike = std::exchange(latest, size32(visits));
    }
    visits.push_back(visit);
    return true;
  }

  std::vector<Visit> visits;

 private:
  Arena& arena_;
  Interner<Id> states_;
  Interner<IdPair> kinds_;
  std::vector<uint32_t> least_costs_;
  std::vector<Id> latest_alike_;
};

bool Arena::is_satisfiable(Id pattern) {
  const Search search(*this, 1);
  return is_live(pattern);
}

bool Arena::is_live(Id state) {
  if (states_[state].liveness == Liveness::Doubtful) {
    const Descent descent(*this);
    const Liveness found = settle(state);
    states_[state].liveness = found;
  }
  return states_[state].liveness == Liveness::Live;
}

Arena::Liveness Arena::settle(Id state) {
  Shape shape = shapes_[state];
  bool live = true;
  if (shape.kind == Kind::Concat) {
    for (; live && shape.kind == Kind::Concat && states_[state].liveness == Liveness::Doubtful;
         shape = shapes_[state]) {
      live = is_live(shape.a);
      state = shape.b;
    }
    live = live && is_live(state);
  } else if (shape.kind == Kind::Any) {
    live = std::ranges::any_of(lists_[shape.a], [&](Id part) { return is_live(part); });
  } else if (shape.kind == Kind::Repeat) {
    live = is_live(shape.a);
  } else if ((shape.kind == Kind::Length || shape.kind == Kind::Minus) && !is_live(shape.a)) {
    live = false;
  } else if (shape.kind == Kind::All &&
             !std::ranges::all_of(lists_[shape.a], [&](Id part) { return is_live(part); })) {
    live = false;
  } else if (shape.kind == Kind::Length && shape.c != kUnbounded) {
    // No text has more characters than bytes, and one distance serves for every count. To find it is as hard
    // as any search near the limit, so a pattern that is too hard fails here, when it is built.
    live = (distance(shape.a) <= shape.c && shape.b == 0) || search_for_match(state);
  } else {
    live = search_for_match(state);
  }
  return live ? Liveness::Live : Liveness::Dead;
}

// The parts of an intersection are summed, so that progress in any of them counts.
uint32_t Arena::work_left(Id state) const {
  uint32_t sum = 0;
  for (Shape shape; shape = shapes_[state], shape.kind == Kind::Minus || shape.kind == Kind::Length;
       state = shape.a)
    sum = add_lengths(sum, shape.kind == Kind::Length ? shape.b : 0);
  if (shapes_[state].kind != Kind::All) return add_lengths(sum, states_[state].shortest);
  for (Id part : lists_[shapes_[state].a]) sum = add_lengths(sum, states_[part].shortest);
  return sum;
}

// Best first by the work left, so that a long count is not run down before a short way out is tried.
bool Arena::search_for_match(Id start) {
  // A long search asks whether the state is dead whatever its counts are, which is then known for them all.
  constexpr size_t kVisitsBeforeDoubt = 32;
  Search search(*this);
  search.add(start, kNone, 0);
  MinQueue<IdPair> queue;
  for (queue.push({work_left(start), 0}); !queue.empty();) {
    const Id at = queue.top().second;
    const Id next = search.successor(at).first;
    if (next == kNone) queue.pop();
    if (next == kNone || states_[next].liveness == Liveness::Dead) continue;
    if (states_[next].liveness == Liveness::Live) {
      for (Id on_path = at; on_path != kNone; on_path = search.visits[on_path].parent)
        states_[search.visits[on_path].state].liveness = Liveness::Live;
      return true;
    }
    if (!search.add(next, at, 0)) continue;
    queue.push({work_left(next), size32(search.visits) - 1});
    if (search.visits.size() != kVisitsBeforeDoubt) continue;
    if (const Id wider = without_counts(start); wider != start && !is_live(wider)) return false;
  }
  for (const Search::Visit& visit : search.visits) states_[visit.state].liveness = Liveness::Dead;
  return false;
}

uint32_t Arena::distance(Id state) {
  if (states_[state].plain || nullable(state)) return states_[state].shortest;
  if (memo_slot(distances_, state, 0u) == 0) {
    const Descent descent(*this);
    const uint32_t found = find_distance(state);
    distances_[state] = found;
  }
  return distances_[state];
}

uint32_t Arena::find_distance(Id state) {
  const Shape shape = shapes_[state];
  uint32_t found = 0;
  switch (shape.kind) {
    case Kind::Concat:
      for (; shapes_[state].kind == Kind::Concat && !states_[state].plain; state = shapes_[state].b)
        found = add_lengths(found, distance(shapes_[state].a));
      return add_lengths(found, distance(state));
    case Kind::Any:
      found = kUnbounded;
      for (Id part : lists_[shape.a]) {
        if (states_[part].shortest < found) found = std::min(found, distance(part));
      }
      return found;
    case Kind::Repeat:
      return add_lengths(0, distance(shape.a), shape.b);
    case Kind::Length:
      if (shape.b == 0 && distance(shape.a) <= shape.c) return distance(shape.a);
      [[fallthrough]];
    default:
      return is_live(state) ? search_for_distance(state) : kUnbounded;
  }
}

bool Arena::is_nearer(Id state, uint8_t byte) {
  const Id next = derive(state, byte);
  const uint32_t current = distance(state);
  // The bound rules most bytes out without a search.
  return states_[next].shortest < current && is_live(next) && distance(next) < current;
}

// A* on the lower bound. The result is exact, so it does not depend on what the arena has seen before.
uint32_t Arena::search_for_distance(Id start) {
  const auto known = [&](Id state) {
    return states_[state].plain || nullable(state) || memo_slot(distances_, state, 0u);
  };
  Search search(*this);
  search.add(start, kNone, 0);
  MinQueue<std::tuple<uint32_t, uint32_t, Id>> queue;  // Estimated total, estimated rest, visit.
  for (queue.push({states_[start].shortest, states_[start].shortest, 0}); !queue.empty();) {
    const auto [total, rest, at] = queue.top();
    const Id state = search.visits[at].state;
    if (known(state) && distance(state) == rest) {
      for (Id on_path = search.visits[at].parent; on_path != kNone; on_path = search.visits[on_path].parent)
        memo_slot(distances_, search.visits[on_path].state, 0u) = total - search.visits[on_path].cost;
      // No state that was reached can be nearer to an end than this, which guides the next searches.
      for (const Search::Visit& other : search.visits) {
        uint32_t& bound = states_[other.state].shortest;
        bound = std::max(bound, total - std::min(total, other.cost));
      }
      return total;
    }
    const auto [next, cost] = search.successor(at);
    if (next == kNone) queue.pop();
    if (next == kNone || states_[next].liveness == Liveness::Dead) continue;
    const uint32_t estimate = known(next) ? distance(next) : states_[next].shortest;
    if (estimate != kUnbounded && search.add(next, at, cost))
      queue.push({add_lengths(cost, estimate), estimate, size32(search.visits) - 1});
  }
  return kUnbounded;
}

bool Arena::is_open_ended(Id pattern) {
  // "No" is always safe, so a large automaton is not worth exploring.
  constexpr size_t kMostStates = 256;
  if (states_[pattern].open_ended != Answer::Unknown) return states_[pattern].open_ended == Answer::Yes;
  Interner<Id> reached;
  reached.intern(pattern);
  bool endless = pattern != kNothing && pattern != kEpsilon;
  // If every state has a successor other than the end, then every state lies on an endless path.
  for (Id at = 0; endless && at < reached.size(); ++at) {
    const Id state = reached[at];
    bool goes_on = false;
    for (uint8_t byte : distinct_bytes(state, state)) {
      const Id next = step(state, byte);
      if (next == kNothing || next == kEpsilon) continue;
      reached.intern(next);
      goes_on = true;
    }
    endless = goes_on && reached.size() <= kMostStates;
  }
  states_[pattern].open_ended = endless ? Answer::Yes : Answer::No;
  return endless;
}

bool Arena::has_several_texts(Id state) {
  constexpr size_t kLongestBeginning = 256;
  for (size_t length = 0; length < kLongestBeginning && state != kEpsilon; ++length) {
    const ByteSet bytes = next_bytes(state);
    if (bytes.count() + nullable(state) > 1) return true;
    uint8_t byte = 0;
    while (byte < 255 && !bytes[byte]) ++byte;
    state = step(state, byte);
  }
  return false;
}

std::optional<std::vector<std::string>> Arena::list_texts(Id pattern, size_t at_most) {
  std::vector<std::string> texts;
  std::vector<std::pair<Id, std::string>> pending;
  if (is_live(pattern)) pending.emplace_back(pattern, "");
  // Breadth first: each pending prefix stands for at least one more text, so an endless pattern soon
  // overflows.
  for (Search search(*this, 1); !pending.empty();) {
    std::vector<std::pair<Id, std::string>> longer;
    for (const auto& [state, text] : pending) {
      search.spend();
      if (nullable(state)) texts.push_back(text);
      const ByteSet bytes = next_bytes(state);
      for (size_t byte = 0; byte < 256; ++byte) {
        if (bytes[byte])
          longer.emplace_back(step(state, static_cast<uint8_t>(byte)), text + static_cast<char>(byte));
      }
      if (texts.size() + longer.size() > at_most) return std::nullopt;
    }
    pending.swap(longer);
  }
  std::ranges::sort(texts);
  return texts;
}

}  // namespace constrain
