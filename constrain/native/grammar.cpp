#include "grammar.hpp"

namespace constrain {

void Grammar::add(Members list) {
  Part part{Part::Kind::Members, {list.opener, list.separator}, size32(member_lists)};
  for (const Member& member : list.members) part.children.push_back(member.value);
  member_lists.push_back(std::move(list));
  add(std::move(part));
}

bool Grammar::finish(Arena& arena) {
  order_children_first();
  productive_ = measure(arena, false);
  for (const Members& list : member_lists) member_starts.push_back(list.start(arena, productive_));
  return is_productive(0);
}

// Also finds the rules, and whether there is a cycle.
void Grammar::order_children_first() {
  enum class Visit : uint8_t { New, Open, Done };
  if (parts.empty()) throw std::invalid_argument("a grammar needs a start");
  for (const Part& part : parts) {
    if (std::ranges::any_of(part.children, [&](Id child) { return child >= parts.size(); }))
      throw std::invalid_argument("no such part");
  }
  std::vector<Visit> visits(parts.size(), Visit::New);
  std::vector<IdPair> path{{0, 0}};
  visits[0] = Visit::Open;
  while (!path.empty()) {
    const Id part = path.back().first, next = path.back().second++;
    if (next == parts[part].children.size()) {
      visits[part] = Visit::Done;
      order_.push_back(part);
      path.pop_back();
      continue;
    }
    const Id child = parts[part].children[next];
    if (visits[child] == Visit::New) {
      visits[child] = Visit::Open;
      path.push_back({child, 0});
    } else {
      parts[child].is_rule = !parts[child].children.empty();
      is_recursive_ = is_recursive_ || visits[child] == Visit::Open;
    }
  }
}

const std::vector<uint32_t>& Grammar::lengths(Arena& arena) {
  if (lengths_.empty()) lengths_ = measure(arena, true);
  return lengths_;
}

// Unless `exactly`, every length is 0 or kUnbounded, which spares the searches.
std::vector<uint32_t> Grammar::measure(Arena& arena, bool exactly) const {
  std::vector<uint32_t> known(parts.size(), kUnbounded);
  for (bool again = true; again;) {
    again = false;
    for (Id part : order_) {
      if (known[part] == 0) continue;
      const uint32_t length = measure_part(arena, parts[part], known, exactly);
      if (length >= known[part]) continue;
      known[part] = length;
      again = is_recursive_;
    }
  }
  return known;
}

uint32_t Grammar::measure_part(Arena& arena, const Part& part, const std::vector<uint32_t>& known,
                               bool exactly) const {
  uint32_t length = 0;
  switch (part.kind) {
    case Part::Kind::Terminal:
      return !arena.is_satisfiable(part.detail) ? kUnbounded : exactly ? arena.distance(part.detail) : 0;
    case Part::Kind::Event:
      return exactly && (part.detail & kSpecialToken);
    case Part::Kind::Sequence:
      for (Id child : part.children) length = add_lengths(length, known[child]);
      return length;
    case Part::Kind::Choice:
      length = kUnbounded;
      for (Id child : part.children) length = std::min(length, known[child]);
      return length;
    case Part::Kind::Repeat:
      return part.low > part.high ? kUnbounded : add_lengths(0, known[part.children[0]], part.low);
    case Part::Kind::Members: {
      const Members& list = member_lists[part.detail];
      const Progress start = list.start(arena, known);
      OwedLength owed;
      return start.empty() ? kUnbounded : exactly ? list.shortest_rest(arena, start, known, owed) : 0;
    }
  }
  return length;
}

}  // namespace constrain
