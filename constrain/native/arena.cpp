// Building patterns. Each constructor simplifies, which is what keeps the number of derivatives finite.
#include "arena.hpp"

namespace constrain {
namespace {

// Shorter option lists become plain literals, whose states other grammars can share.
constexpr size_t kLongList = 32;

}  // namespace

Arena::Arena(const ByteSet& alphabet, const Limits& first_limits)
    : limits(first_limits), alphabet_(alphabet), rows_{kNone} {
  intern_partition({});
  for (size_t byte = 0; byte < 256; ++byte) {
    Labels labels{};
    labels[byte] = 1;
    intern_partition(labels);
  }
  make({Kind::Nothing});
  make({Kind::Epsilon});
  for (size_t byte = 0; byte < 256; ++byte) single_bytes_[byte] = byte_set(ByteSet().set(byte));
}

size_t Arena::bytes() const {
  return shapes_.bytes() + states_.capacity() * (sizeof(State) + sizeof(Profile)) +
         (rows_.capacity() + distances_.capacity() + uncounted_.capacity()) * 4 + lists_.bytes() +
         byte_sets_.bytes() + word_list_bytes_ + 2 * partitions_.bytes() + refined_lists_.bytes();
}

Id Arena::make(const Shape& shape) {
  const auto [id, is_new] = shapes_.insert(shape);
  if (!is_new) return id;
  states_.push_back(describe(shape));
  profiles_.push_back(profile_of(shape));
  if (id % 4096 == 0 && bytes() - bytes_at_last_refusal_ > limits.grammar_bytes) {
    // The other grammars in this arena did nothing wrong, and must be able to go on.
    bytes_at_last_refusal_ = bytes();
    throw LimitExceeded("grammar_bytes", "the memory of the automata");
  }
  return id;
}

Arena::State Arena::describe(const Shape& shape) const {
  State state;
  const auto narrow_kinds_to = [&](Id part) {
    state.kinds &= kinds(part);
    state.last_kinds &= last_kinds(part);
  };
  switch (shape.kind) {
    case Kind::Nothing:
      state.shortest = kUnbounded;
      state.liveness = Liveness::Dead;
      return state;
    case Kind::Epsilon:
      state.only_literals = true;
      state.kinds = state.last_kinds = 0;
      break;
    case Kind::Set: {
      const auto bits = byte_sets_[shape.a];
      Id count = 0, last = 0;
      state.kinds = 0;
      for (Id byte = 0; (byte = next_bit(bits.data(), byte, 256)) < 256; last = byte++, ++count)
        state.kinds |= kind_of(static_cast<uint8_t>(byte));
      state.last_kinds = state.kinds;
      state.shortest = 1;
      state.only_literals = count == 1;
      if (count == 1) state.only_byte = static_cast<int16_t>(last);
      break;
    }
    case Kind::Concat: {
      const State &head = states_[shape.a], &tail = states_[shape.b];
      state.shortest = add_lengths(head.shortest, tail.shortest);
      state.plain = head.plain && tail.plain;
      state.only_literals = head.only_literals && tail.only_literals;
      if (!head.nullable) state.only_byte = head.only_byte;
      state.kinds = head.kinds | tail.kinds;
      state.last_kinds = tail.nullable ? head.last_kinds | tail.last_kinds : tail.last_kinds;
      break;
    }
    case Kind::Any:
      state.shortest = kUnbounded;
      state.only_literals = true;
      state.kinds = state.last_kinds = 0;
      for (Id part : lists_[shape.a]) {
        state.kinds |= kinds(part);
        state.last_kinds |= last_kinds(part);
        state.shortest = std::min(state.shortest, states_[part].shortest);
        state.plain = state.plain && states_[part].plain;
        state.only_literals = state.only_literals && states_[part].only_literals;
      }
      break;
    case Kind::All:
      for (Id part : lists_[shape.a]) {
        state.shortest = std::max(state.shortest, states_[part].shortest);
        narrow_kinds_to(part);
      }
      state.plain = false;
      break;
    case Kind::Repeat:
      state.shortest = add_lengths(0, states_[shape.a].shortest, shape.b);
      state.plain = states_[shape.a].plain;
      narrow_kinds_to(shape.a);
      break;
    case Kind::Minus:
    case Kind::Except:
      state.shortest = std::max<uint32_t>(states_[shape.a].shortest, nullable(shape.b));
      state.plain = false;
      narrow_kinds_to(shape.a);
      break;
    case Kind::Length:
      state.shortest = std::max(states_[shape.a].shortest, add_lengths(states_[shape.d].shortest, shape.b));
      state.plain = false;
      narrow_kinds_to(shape.a);
      break;
    case Kind::Words:
      state.shortest = word_lists_[shape.a].shortest({shape.b, shape.c, shape.d});
      state.only_byte = static_cast<int16_t>(word_lists_[shape.a].only_byte({shape.b, shape.c, shape.d}));
      break;
    case Kind::Multiple:
      // The fewest digits that can bring the remainder to zero.
      for (uint64_t scale = 1, rest = shape.b; (shape.a - rest) % shape.a >= scale; scale *= 10) {
        rest = rest * 10 % shape.a;
        ++state.shortest;
      }
      state.plain = false;
      break;
  }
  state.nullable = state.shortest == 0;
  const bool is_sure = shape.kind == Kind::Except || (shape.kind == Kind::Length && surely_fits(shape));
  if (!state.plain && !state.nullable && !is_sure) state.liveness = Liveness::Doubtful;
  return state;
}

Id Arena::byte_set(ByteSet bytes) {
  bytes &= alphabet_;
  if (bytes.none()) return kNothing;
  std::array<uint32_t, 8> bits{};
  for (size_t word = 0; word < 8; ++word) {
    bits[word] = static_cast<uint32_t>((bytes >> (32 * word) & ByteSet(UINT32_MAX)).to_ulong());
  }
  return make({Kind::Set, byte_sets_.intern(bits)});
}

Id Arena::literal(std::string_view bytes) {
  Id pattern = kEpsilon;
  for (auto byte = bytes.rbegin(); byte != bytes.rend(); ++byte) {
    pattern = concat(single_bytes_[static_cast<uint8_t>(*byte)], pattern);
  }
  return pattern;
}

Id Arena::escape(std::string_view bytes) {
  if (!spellable(bytes)) return kNothing;
  Id rest = kEpsilon;
  for (size_t at = bytes.size(); at-- > 0;)
    rest = concat(make({Kind::Set, shapes_[single_bytes_[static_cast<uint8_t>(bytes[at])]].a, at > 0}), rest);
  return rest;
}

bool Arena::spellable(std::string_view bytes) const {
  return std::ranges::all_of(bytes, [&](char byte) { return alphabet_[static_cast<uint8_t>(byte)]; });
}

Id Arena::options(std::vector<std::string_view> texts) {
  std::erase_if(texts, [&](std::string_view text) { return !spellable(text); });
  if (texts.size() > kLongList) return add_word_list(WordList::of_options(std::move(texts)));
  std::vector<Id> literals;
  for (std::string_view text : texts) literals.push_back(literal(text));
  return any_of(std::move(literals));
}

Id Arena::substring(const std::vector<std::string_view>& chunks) {
  // No run can cross a chunk that cannot be spelled.
  std::vector<Id> stretches{kEpsilon};
  for (auto start = chunks.begin(); start != chunks.end();) {
    const auto end =
        std::find_if(start, chunks.end(), [&](std::string_view chunk) { return !spellable(chunk); });
    stretches.push_back(add_word_list(WordList::of_chunk_runs({start, end})));
    start = end == chunks.end() ? end : end + 1;
  }
  return any_of(std::move(stretches));
}

Id Arena::add_word_list(WordList list) {
  word_list_bytes_ += list.bytes();
  word_lists_.push_back(std::move(list));
  return words(size32(word_lists_) - 1, word_lists_.back().all());
}

Id Arena::words(Id list, WordList::Range range) {
  return range.low == range.high ? kNothing : make({Kind::Words, list, range.low, range.high, range.depth});
}

Id Arena::digit_multiple(uint32_t modulus, uint32_t remainder) {
  return make({Kind::Multiple, modulus, remainder});
}

Id Arena::concat(Id head, Id tail) {
  if (head == kNothing || tail == kNothing) return kNothing;
  if (head == kEpsilon) return tail;
  if (tail == kEpsilon) return head;
  // Chains lean right, so that equal remainders are equal states.
  std::vector<Id> links;
  for (; shapes_[head].kind == Kind::Concat; head = shapes_[head].b) links.push_back(shapes_[head].a);
  Id chain = make({Kind::Concat, head, tail});
  for (auto link = links.rbegin(); link != links.rend(); ++link) chain = make({Kind::Concat, *link, chain});
  return chain;
}

void Arena::flatten(Kind kind, std::vector<Id>& patterns) const {
  for (size_t at = 0, given = patterns.size(); at < given; ++at) {
    const Shape shape = shapes_[patterns[at]];
    if (shape.kind != kind) continue;
    const Ids parts = lists_[shape.a];
    patterns[at] = parts[0];
    patterns.insert(patterns.end(), parts.begin() + 1, parts.end());
  }
  sort_unique(patterns);
}

Id Arena::any_of(std::vector<Id> patterns) {
  std::erase(patterns, kNothing);
  if (patterns.size() > 1) flatten(Kind::Any, patterns);
  if (std::ranges::count_if(patterns, [&](Id part) { return profiles_[part].counts != 0; }) > 1)
    unite_counts(patterns);
  if (patterns.size() < 2) return patterns.empty() ? kNothing : patterns[0];
  return make({Kind::Any, lists_.intern(patterns)});
}

Id Arena::all_of(std::vector<Id> patterns) {
  flatten(Kind::All, patterns);
  if (patterns.size() == 1 || patterns[0] == kNothing) return patterns[0];
  if (patterns[0] == kEpsilon) {
    return std::ranges::all_of(patterns, [&](Id part) { return nullable(part); }) ? kEpsilon : kNothing;
  }
  // A length stays outermost, where it is kept out of the searches.
  for (Id& part : patterns) {
    if (const Shape shape = shapes_[part]; shape.kind == Kind::Length) {
      const Descent descent(*this);
      part = shape.a;
      return length(all_of(std::move(patterns)), shape.b, shape.c, shape.d);
    }
  }
  const Id all = make({Kind::All, lists_.intern(patterns)});
  return profiles_[all].fewest > profiles_[all].most ? kNothing : all;
}

Id Arena::repeat(Id body, uint32_t low, uint32_t high) {
  if (low > high) return kNothing;
  if (body == kNothing) return low == 0 ? kEpsilon : kNothing;
  if (high == 0 || body == kEpsilon) return kEpsilon;
  if (nullable(body)) low = 0;
  if (high == 1 && (low == 1 || nullable(body))) return body;
  return make({Kind::Repeat, body, low, high});
}

Id Arena::minus(Id base, Id excluded) {
  if (base == kNothing || excluded == kNothing) return base;
  if (base == excluded) return kNothing;
  if (base == kEpsilon) return nullable(excluded) ? kNothing : kEpsilon;
  if (const Shape shape = shapes_[base]; shape.kind == Kind::Length)
    return length(minus(shape.a, excluded), shape.b, shape.c, shape.d);
  return make({Kind::Minus, base, excluded});
}

Id Arena::except_words(Id base, Id excluded) {
  if (base == kNothing || base == kEpsilon || excluded == kNothing) return minus(base, excluded);
  return make({Kind::Except, base, excluded});
}

Id Arena::with_word(Id known, std::string_view word) {
  std::vector<Id> path{known};
  size_t at = 0;
  for (; at < word.size() && path.back() != kNothing; ++at)
    path.push_back(derive(path.back(), static_cast<uint8_t>(word[at])));
  Id rest = any_of({path.back(), literal(word.substr(at))});
  while (at-- > 0) {
    const auto byte = static_cast<uint8_t>(word[at]);
    std::vector<Id> branches{path[at]};
    flatten(Kind::Any, branches);
    std::erase_if(branches, [&](Id branch) { return only_byte(branch) == byte; });
    branches.push_back(concat(single_bytes_[byte], rest));
    rest = any_of(std::move(branches));
  }
  return rest;
}

IdPair Arena::relax(Id state) const {
  const Shape shape = shapes_[state];
  return shape.kind == Kind::Except ? IdPair{shape.a, shape.b} : IdPair{state, kNothing};
}

}  // namespace constrain
