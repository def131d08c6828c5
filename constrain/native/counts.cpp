// Keeps counted repeats from multiplying the states.
//
// States that differ only in their counts have the same outline. Among those, one often includes another, and
// then a union or a search needs only the larger. A limit on a text's characters is checked against the
// lengths that its pattern can have, which are known from the pattern's structure.
#include <tuple>

#include "arena.hpp"

namespace constrain {
namespace {

uint32_t mix(uint32_t first, uint32_t second, uint32_t third = 0) {
  const uint32_t words[] = {first, second, third};
  return hash_words(words, 3);
}

}  // namespace

Arena::Profile Arena::profile_of(const Shape& shape) const {
  const auto kind = static_cast<uint32_t>(shape.kind);
  Profile made{.outline = mix(kind, shape.a, mix(shape.b, shape.c, shape.d))};
  switch (shape.kind) {
    case Kind::Nothing:
    case Kind::Words:
    case Kind::Multiple:
      break;
    case Kind::Epsilon:
      made.most = 0;
      made.gap = 1;
      break;
    case Kind::Set: {
      const auto bits = byte_sets_[shape.a];
      made.fewest = !shape.b && !(bits[4] | bits[5]);
      made.most = !shape.b && (bits[0] | bits[1] | bits[2] | bits[3] | bits[6] | bits[7]);
      made.gap = 1;
      break;
    }
    case Kind::Concat: {
      const Profile &head = profiles_[shape.a], &tail = profiles_[shape.b];
      return {add_lengths(head.fewest, tail.fewest), add_lengths(head.most, tail.most),
              head.gap && tail.gap ? std::max(head.gap, tail.gap) : 0, mix(kind, head.outline, tail.outline),
              head.counts + 3 * tail.counts};
    }
    case Kind::Any: {
      made = {kUnbounded, 0, 1, kind};
      uint32_t last_start = 0, first_end = kUnbounded;
      for (Id id : lists_[shape.a]) {
        const Profile& part = profiles_[id];
        made = {std::min(made.fewest, part.fewest), std::max(made.most, part.most),
                made.gap && part.gap ? std::max(made.gap, part.gap) : 0, made.outline + part.outline,
                made.counts + part.counts};
        last_start = std::max(last_start, part.fewest);
        first_end = std::min(first_end, part.most);
      }
      if (made.gap && last_start > first_end) made.gap = std::max(made.gap, last_start - first_end);
      break;
    }
    case Kind::All:
      made.outline = kind;
      for (Id id : lists_[shape.a]) {
        const Profile& part = profiles_[id];
        made = {std::max(made.fewest, part.fewest), std::min(made.most, part.most), 0,
                made.outline + part.outline, made.counts + part.counts};
      }
      break;
    case Kind::Repeat: {
      const Profile& body = profiles_[shape.a];
      const bool is_counted = shape.b > 1 || shape.c != kUnbounded;
      return {add_lengths(0, body.fewest, shape.b),
              shape.c == kUnbounded ? kUnbounded : add_lengths(0, body.most, shape.c),
              body.gap && shape.b != shape.c ? std::max(body.gap, body.fewest) : body.gap, mix(kind, shape.a),
              is_counted || body.counts ? mix(kind, shape.b, shape.a) | 1 : 0};
    }
    case Kind::Minus:
    case Kind::Except: {
      const Profile &base = profiles_[shape.a], &excluded = profiles_[shape.b];
      return {base.fewest, base.most, 0, mix(kind, base.outline, excluded.outline),
              base.counts + 5 * excluded.counts};
    }
    case Kind::Length: {
      const Profile& body = profiles_[shape.a];
      return {std::max(body.fewest, shape.b), std::min(body.most, shape.c), 0,
              mix(kind, body.outline, shape.d), mix(kind, shape.b, body.counts) | 1};
    }
  }
  return made;
}

Id Arena::length(Id body, uint32_t low, uint32_t high, Id characters) {
  if (body == kNothing || characters == kNothing) return kNothing;
  if (const Shape inner = shapes_[body]; inner.kind == Kind::Length && inner.d == characters)
    return length(inner.a, std::max(low, inner.b), std::min(high, inner.c), characters);
  const Profile own = profiles_[body];
  if (std::max(low, own.fewest) > std::min(high, own.most)) return kNothing;
  if (low <= own.fewest) low = 0;
  if (high >= own.most) high = kUnbounded;
  return low == 0 && high == kUnbounded ? body : make({Kind::Length, body, low, high, characters});
}

// Whether the structure alone shows that some match of the body has one of the lengths.
bool Arena::surely_fits(const Shape& length) const {
  const uint32_t gap = profiles_[length.a].gap;
  return gap && (length.b == 0 || length.c == kUnbounded || length.c - length.b + 1 >= gap);
}

// True only if every match of `part` matches `whole`. Only the counts are compared.
bool Arena::includes(Id whole, Id part) {
  for (; whole != part; whole = shapes_[whole].b, part = shapes_[part].b) {
    const Shape outer = shapes_[whole], inner = shapes_[part];
    if (profiles_[whole].outline != profiles_[part].outline || outer.kind != inner.kind) return false;
    const Descent descent(*this);
    const bool wider = outer.b <= inner.b && outer.c >= inner.c;
    switch (outer.kind) {
      case Kind::Concat:
        if (!includes(outer.a, inner.a)) return false;
        break;
      case Kind::Repeat:
        return wider && outer.a == inner.a;
      case Kind::Length:
        return wider && outer.d == inner.d && includes(outer.a, inner.a);
      case Kind::Minus:
        return includes(outer.a, inner.a) && includes(inner.b, outer.b);
      case Kind::Any:
        return std::ranges::all_of(lists_[inner.a], [&](Id small) {
          return std::ranges::any_of(lists_[outer.a], [&](Id large) { return includes(large, small); });
        });
      case Kind::All:
        return std::ranges::all_of(lists_[outer.a], [&](Id large) {
          return std::ranges::any_of(lists_[inner.a], [&](Id small) { return includes(large, small); });
        });
      default:
        return false;
    }
  }
  return true;
}

// The union of two patterns of one outline as a single such pattern, or kNone.
Id Arena::united(Id first, Id second) {
  if (includes(first, second)) return first;
  if (includes(second, first)) return second;
  const Shape one = shapes_[first], other = shapes_[second];
  if (one.kind != other.kind) return kNone;
  if (one.kind == Kind::Repeat) {
    const bool touch = std::max(one.b, other.b) <= uint64_t{std::min(one.c, other.c)} + 1;
    return one.a == other.a && touch ? repeat(one.a, std::min(one.b, other.b), std::max(one.c, other.c))
                                     : kNone;
  }
  if (one.kind != Kind::Concat || one.b != other.b) return kNone;
  const Id head = united(one.a, other.a);
  return head == kNone ? kNone : concat(head, one.b);
}

void Arena::unite_counts(std::vector<Id>& alternatives) {
  // Sorted like this, the patterns that can be united are near each other.
  constexpr size_t kNeighbours = 8;
  const auto counted = std::ranges::partition(alternatives, [&](Id id) { return !profiles_[id].counts; });
  std::ranges::sort(counted, {}, [&](Id id) {
    return std::tuple(profiles_[id].outline, profiles_[id].fewest, ~profiles_[id].most, id);
  });
  for (size_t at = 1; at < counted.size(); ++at) {
    Id& latest = counted.begin()[static_cast<ptrdiff_t>(at)];
    for (Id& earlier : std::span(&latest - std::min(at, kNeighbours), &latest)) {
      if (earlier == kNothing || profiles_[earlier].outline != profiles_[latest].outline) continue;
      if (const Id both = united(earlier, latest); both != kNone)
        std::tie(earlier, latest) = std::pair(kNothing, both);
    }
  }
  std::erase(alternatives, kNothing);
  sort_unique(alternatives);
}

// A pattern that matches all that this one does. It has no counts, and so few states.
Id Arena::without_counts(Id state) {
  if (!profiles_[state].counts) return state;
  if (memo_slot(uncounted_, state, kNone) != kNone) return uncounted_[state];
  const Descent descent(*this);
  const Shape shape = shapes_[state];
  std::vector<Id> parts;
  Id wider = state;
  if (shape.kind == Kind::Concat) {
    for (; shapes_[wider].kind == Kind::Concat && profiles_[wider].counts; wider = shapes_[wider].b)
      parts.push_back(shapes_[wider].a);
    for (wider = without_counts(wider); !parts.empty(); parts.pop_back())
      wider = concat(without_counts(parts.back()), wider);
  } else if (shape.kind == Kind::Any || shape.kind == Kind::All) {
    for (Id part : lists_[shape.a]) parts.push_back(without_counts(part));
    wider = shape.kind == Kind::Any ? any_of(std::move(parts)) : all_of(std::move(parts));
  } else if (shape.kind == Kind::Repeat) {
    wider = repeat(without_counts(shape.a), std::min(shape.b, 1u), kUnbounded);
  } else if (shape.kind == Kind::Minus) {
    // To exclude less is to match more.
    parts = {shape.b};
    flatten(Kind::Any, parts);
    std::erase_if(parts, [&](Id part) { return profiles_[part].counts != 0; });
    wider = minus(without_counts(shape.a), any_of(std::move(parts)));
  } else if (shape.kind == Kind::Length) {
    wider = without_counts(shape.a);
  }
  return memo_slot(uncounted_, state, kNone) = wider;
}

// The state as a union of states, if it follows several counts at once; else nothing. Sets of counts can be
// exponentially many, where single counts are few.
std::vector<Id> Arena::branches(Id state) {
  if (!profiles_[state].counts) return {};
  const Descent descent(*this);
  const Shape shape = shapes_[state];
  std::vector<Id> found;
  if (shape.kind == Kind::Any) {
    const Ids parts = lists_[shape.a];
    if (std::ranges::count_if(parts, [&](Id part) { return profiles_[part].counts != 0; }) > 1)
      found.assign(parts.begin(), parts.end());
  } else if (shape.kind == Kind::All) {
    const Ids parts = lists_[shape.a];
    for (size_t at = 0; at < parts.size() && found.empty(); ++at) {
      for (Id branch : branches(parts[at])) {
        std::vector<Id> with_branch(parts.begin(), parts.end());
        with_branch[at] = branch;
        found.push_back(all_of(std::move(with_branch)));
      }
    }
  } else if (shape.kind == Kind::Concat || shape.kind == Kind::Minus || shape.kind == Kind::Length) {
    for (Id branch : branches(shape.a)) {
      found.push_back(shape.kind == Kind::Concat  ? concat(branch, shape.b)
                      : shape.kind == Kind::Minus ? minus(branch, shape.b)
                                                  : length(branch, shape.b, shape.c, shape.d));
    }
  }
  return found;
}

Id Arena::clamp_counts(Id state, uint32_t horizon) {
  // A count that is being run down sits at the front, behind at most the rest of one character.
  constexpr size_t kLinksToSearch = 4;
  if (!profiles_[state].counts) return state;
  std::array<Id, kLinksToSearch> before;
  Id rest = state;
  for (size_t seen = 0; seen < kLinksToSearch && rest != kEpsilon; ++seen) {
    const Shape chain = shapes_[rest];
    before[seen] = chain.kind == Kind::Concat ? chain.a : rest;
    rest = chain.kind == Kind::Concat ? chain.b : kEpsilon;
    const Shape link = shapes_[before[seen]];
    if (link.kind != Kind::Repeat || link.c <= horizon || (link.c == kUnbounded && link.b <= horizon))
      continue;
    Id clamped = concat(repeat(link.a, std::min(link.b, horizon + 1), kUnbounded), rest);
    while (seen > 0) clamped = concat(before[--seen], clamped);
    return clamped;
  }
  return state;
}

}  // namespace constrain
