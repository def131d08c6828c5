// Searches through the states of a pattern, each within `limits.search_states`.
#include <queue>
#include <tuple>

#include "arena.hpp"

namespace constrain {
namespace {

template <class Entry>
using MinQueue = std::priority_queue<Entry, std::vector<Entry>, std::greater<>>;

}  // namespace

void Arena::check_budget(size_t visited) {
  poll();
  if (visited > limits.search_states) {
    throw LimitExceeded("search_states", "the states of an intersection or difference of patterns");
  }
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
  } else {
    live = search_for_match(state);
  }
  return live ? Liveness::Live : Liveness::Dead;
}

// Best first by the lower bound, so that a long count is not run down before a short way out is tried.
bool Arena::search_for_match(Id start) {
  // The parts of an intersection are summed, so that progress in any of them counts.
  const auto work_left = [&](Id state) {
    while (shapes_[state].kind == Kind::Minus) state = shapes_[state].a;
    if (shapes_[state].kind != Kind::All) return states_[state].shortest;
    uint32_t sum = 0;
    for (Id part : lists_[shapes_[state].a]) sum = add_lengths(sum, states_[part].shortest);
    return sum;
  };
  Interner<Id> visited;
  std::vector<Id> parents{kNone};
  MinQueue<IdPair> queue;
  queue.push({0, visited.intern(start)});
  while (!queue.empty()) {
    const Id at = queue.top().second;
    queue.pop();
    const Id state = visited[at];
    for (uint8_t byte : distinct_bytes(state, state)) {
      const Id next = derive(state, byte);
      if (states_[next].liveness == Liveness::Dead) continue;
      if (states_[next].liveness == Liveness::Live) {
        for (Id on_path = at; on_path != kNone; on_path = parents[on_path]) {
          states_[visited[on_path]].liveness = Liveness::Live;
        }
        return true;
      }
      if (const auto [index, is_new] = visited.insert(next); is_new) {
        parents.push_back(at);
        queue.push({work_left(next), index});
      }
    }
    check_budget(visited.size());
  }
  for (Id at = 0; at < visited.size(); ++at) states_[visited[at]].liveness = Liveness::Dead;
  return false;
}

uint32_t Arena::distance(Id state) {
  if (states_[state].plain || nullable(state)) return states_[state].shortest;
  if (memo_slot(distances_, state, 0u) == 0) {
    const uint32_t found = search_for_distance(state);
    distances_[state] = found;
  }
  return distances_[state];
}

bool Arena::is_nearer(Id state, uint8_t byte) {
  const Id next = derive(state, byte);
  const uint32_t current = distance(state);
  // The bound rules most bytes out without a search.
  return states_[next].shortest < current && is_live(next) && distance(next) < current;
}

// A* on the lower bound. The result is exact, so it does not depend on what the arena has seen before.
uint32_t Arena::search_for_distance(Id start) {
  struct Visit {
    Id state, parent;
    uint32_t depth;
  };
  std::vector<Visit> visits{{start, kNone, 0}};
  Interner<Id> expanded;
  const auto known = [&](Id state) {
    return states_[state].plain || nullable(state) || memo_slot(distances_, state, 0u);
  };
  MinQueue<std::tuple<uint32_t, uint32_t, Id>> queue;  // Estimated total, estimated rest, visit.
  queue.push({0, 0, 0});
  while (!queue.empty()) {
    const auto [total, rest, at] = queue.top();
    queue.pop();
    const Visit visit = visits[at];
    if (known(visit.state)) {
      for (Id on_path = visit.parent; on_path != kNone; on_path = visits[on_path].parent) {
        memo_slot(distances_, visits[on_path].state, 0u) = total - visits[on_path].depth;
      }
      return total;
    }
    if (!expanded.insert(visit.state).second) continue;
    check_budget(expanded.size());
    for (uint8_t byte : distinct_bytes(visit.state, visit.state)) {
      const Id next = derive(visit.state, byte);
      if (states_[next].liveness == Liveness::Dead) continue;
      const uint32_t estimate = known(next) ? distance(next) : states_[next].shortest;
      queue.push({add_lengths(visit.depth + 1, estimate), estimate, size32(visits)});
      visits.push_back({next, at, visit.depth + 1});
    }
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

std::optional<std::vector<std::string>> Arena::list_texts(Id pattern, size_t at_most) {
  std::vector<std::string> texts;
  std::vector<std::pair<Id, std::string>> pending;
  if (is_live(pattern)) pending.emplace_back(pattern, "");
  // Breadth first: each pending prefix stands for at least one more text, so an endless pattern soon
  // overflows.
  for (size_t visited = 0; !pending.empty(); check_budget(visited)) {
    std::vector<std::pair<Id, std::string>> longer;
    for (const auto& [state, text] : pending) {
      if (nullable(state)) texts.push_back(text);
      const ByteSet bytes = next_bytes(state);
      for (size_t byte = 0; byte < 256; ++byte) {
        if (bytes[byte])
          longer.emplace_back(step(state, static_cast<uint8_t>(byte)), text + static_cast<char>(byte));
      }
      if (texts.size() + longer.size() > at_most) return std::nullopt;
    }
    visited += pending.size();
    pending.swap(longer);
  }
  std::ranges::sort(texts);
  return texts;
}

}  // namespace constrain
