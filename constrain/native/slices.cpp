#include "slices.hpp"

namespace constrain {
namespace {

constexpr size_t kFewestTokensAfterLead = 128;
// A smaller slice is walked faster than its survival is found.
constexpr size_t kFewestTokensInSlice = 32;
constexpr size_t kMostStatesExplored = 512;

// These characters, and all beyond ASCII but the spaces and line ends.
CharRanges with_unicode(CharRanges ranges) {
  ranges.insert(ranges.end(), {{0xA1, 0x167F},
                               {0x1681, 0x1FFF},
                               {0x200B, 0x2027},
                               {0x2030, 0x205E},
                               {0x2060, 0x2FFF},
                               {0x3001, 0xFEFE},
                               {0xFF00, 0x10FFFF}});
  return ranges;
}

// A token belongs to the first class that holds all its characters.
const std::array<CharRanges, kCharClasses> kClasses = {
    CharRanges{{'a', 'z'}},
    CharRanges{{'A', 'Z'}},
    CharRanges{{'0', '9'}},
    CharRanges{{'a', 'z'}, {'A', 'Z'}},
    with_unicode({{'a', 'z'}, {'A', 'Z'}}),
    with_unicode({{'!', '!'}, {'#', '['}, {']', '~'}}),
    // What needs no escape in a JSON string, and ends no line.
    CharRanges{{' ', '!'}, {'#', '['}, {']', 0x2027}, {0x202A, 0x10FFFF}},
};

// A character that the token only begins counts too.
uint8_t length_of(std::string_view token) {
  const auto count = std::ranges::count_if(token, [](char byte) { return (byte & 0xC0) != 0x80; });
  return static_cast<uint8_t>(std::min<ptrdiff_t>(count, kAnyLength));
}

ByteKinds kinds_in(std::string_view text) {
  ByteKinds kinds = 0;
  for (char byte : text) kinds |= kind_of(static_cast<uint8_t>(byte));
  return kinds;
}

bool is_lead(const Trie& trie, Id node) {
  const uint8_t byte = trie.labels[node];
  const bool is_letter = (byte | 0x20) >= 'a' && (byte | 0x20) <= 'z';
  return node != Trie::kRoot && byte < 0x80 && !is_letter && (byte < '0' || byte > '9') &&
         trie.past(node).size() >= kFewestTokensAfterLead;
}

class Classifier {
 public:
  explicit Classifier(const ByteSet& alphabet) : arena_(alphabet, {1000, SIZE_MAX, SIZE_MAX, SIZE_MAX}) {
    for (const CharRanges& ranges : kClasses)
      texts_.push_back(arena_.repeat(arena_.chars(ranges), 0, kUnbounded));
  }

  // kCharClasses if there is none.
  size_t class_of(std::string_view text) {
    const auto found = std::ranges::find_if(texts_, [&](Id state) {
      return std::ranges::all_of(text, [&](char byte) {
        return (state = arena_.step(state, static_cast<uint8_t>(byte))) != Arena::kNothing;
      });
    });
    return static_cast<size_t>(found - texts_.begin());
  }

 private:
  Arena arena_;
  std::vector<Id> texts_;
};

}  // namespace

Slices::Slices(const std::vector<std::string>& tokens, const Trie& trie, const ByteSet& alphabet,
               uint32_t mask_words)
    : up_to_length_(kAnyLength + 1, std::vector<uint32_t>(mask_words)) {
  for (const auto [token, offset] : trie.suffixes)
    set_bit(up_to_length_[length_of(tokens[token])].data(), token);
  for (size_t length = 1; length <= kAnyLength; ++length) {
    for (size_t word = 0; word < mask_words; ++word)
      up_to_length_[length][word] |= up_to_length_[length - 1][word];
  }

  // The root's children come right after it.
  ranges_.resize(trie.nodes[Trie::kRoot].children_end);
  std::vector<std::array<std::vector<Suffix>, kCharClasses + 1>> members(ranges_.size());
  Classifier classifier(alphabet);
  for (Id node = 1; node < ranges_.size(); ++node) {
    const bool lead = is_lead(trie, node);
    for (const Suffix& whole : lead ? trie.past(node) : trie.under(node)) {
      const size_t char_class = classifier.class_of(std::string_view(tokens[whole.token]).substr(lead));
      members[lead ? node : Trie::kRoot][char_class].push_back(whole);
    }
  }
  for (Id node = 0; node < ranges_.size(); ++node) {
    ranges_[node].first = size32(all);
    std::vector<Suffix>& others = members[node].back();
    for (Id char_class = 0; char_class < kCharClasses; ++char_class) {
      std::vector<Suffix>& alike = members[node][char_class];
      if (alike.size() < kFewestTokensInSlice) {
        others.insert(others.end(), alike.begin(), alike.end());
      } else {
        add(tokens, std::move(alike), node != Trie::kRoot, char_class);
      }
    }
    // Most of the others hold a line break. Without a quote before it, no string can take or end in them.
    const auto breaking = std::ranges::stable_partition(others, [&](const Suffix& whole) {
      const ByteKinds kinds = kinds_in(std::string_view(tokens[whole.token]).substr(node != Trie::kRoot));
      return (kinds & (kControlBytes | kQuote)) != kControlBytes;
    });
    if (!breaking.empty()) add(tokens, {breaking.begin(), breaking.end()}, node != Trie::kRoot, kNone);
    others.erase(breaking.begin(), breaking.end());
    if (!others.empty()) add(tokens, std::move(others), node != Trie::kRoot, kNone);
    ranges_[node].second = size32(all);
  }
}

void Slices::add(const std::vector<std::string>& tokens, std::vector<Suffix> members, bool has_lead,
                 Id char_class) {
  Slice& slice =
      all.emplace_back(Slice{Trie::opened(tokens, std::move(members)), has_lead, char_class, {}, {}});
  const Trie& trie = slice.trie;
  for (const Suffix& whole : trie.suffixes) {
    const ByteKinds kinds = kinds_in(std::string_view(tokens[whole.token]).substr(has_lead));
    slice.kinds_in_all &= kinds;
    slice.kinds_in_any |= kinds;
  }
  if (char_class == kNone) return;

  // Children come after their parents.
  slice.longest_under.resize(trie.nodes.size());
  for (Id node = size32(trie.nodes); node-- > 0;) {
    uint8_t& longest = slice.longest_under[node];
    for (const Suffix& whole : trie.ending_at(node)) longest = length_of(tokens[whole.token]);
    for (Id child = trie.nodes[node].children; child < trie.nodes[node].children_end; ++child)
      longest = std::max(longest, slice.longest_under[child]);
  }
  longest_of_class[char_class] = std::max(longest_of_class[char_class], slice.longest_under[slice.root]);
  if (trie.suffixes.size() < up_to_length_[0].size() / 4) return;
  slice.members.resize(up_to_length_[0].size());
  for (const Suffix& whole : trie.suffixes) set_bit(slice.members.data(), whole.token);
}

void Slices::allow(const Slice& slice, uint32_t length, uint32_t* mask) const {
  const uint32_t* const short_enough = up_to_length_[length].data();
  for (size_t word = 0; word < slice.members.size(); ++word)
    mask[word] |= slice.members[word] & short_enough[word];
  if (!slice.members.empty()) return;
  for (const Suffix& whole : slice.trie.suffixes) {
    if (test_bit(short_enough, whole.token)) set_bit(mask, whole.token);
  }
}

Survivals::Survivals(Arena& arena, const Slices& slices) : arena_(arena), slices_(slices) {
  for (size_t at = 0; at < kCharClasses; ++at) characters_[at] = arena.chars(kClasses[at]);
}

Survival Survivals::find(Id state, Id char_class) {
  // Most states fail on the first character of the class, and are not worth remembering.
  const auto first = static_cast<uint8_t>(kClasses[char_class][0].first);
  if (arena_.step(state, first) == Arena::kNothing) return {};
  if (const std::optional<Survival> survival = known(state, char_class).survival) return *survival;
  const Survival survival = measure(state, char_class);
  known(state, char_class).survival = survival;
  return survival;
}

// Breadth first, a character at a time.
Survival Survivals::measure(Id start, Id char_class) {
  // With a lead added, a length must still be below kAnyLength.
  const uint8_t most = std::min<uint8_t>(slices_.longest_of_class[char_class], kAnyLength - 2);
  Interner<Id> reached;
  reached.intern(start);
  std::vector<Id> level{start}, next;
  bool can_be_exact = true;
  uint8_t length = 0;
  for (; length < most && reached.size() <= kMostStatesExplored; ++length, level.swap(next)) {
    next.clear();
    for (Id state : level) {
      std::optional<Successors> successors = known(state, char_class).successors;
      if (!successors) {
        successors = find_successors(state, char_class);
        known(state, char_class).successors = successors;
      }
      if (successors->list == kNone) {
        const auto dies = [&](Id each) { return dies_at_once(each, char_class); };
        return {length, can_be_exact && std::ranges::all_of(level, dies)};
      }
      can_be_exact = can_be_exact && !successors->can_finish;
      next.insert(next.end(), lists_[successors->list].begin(), lists_[successors->list].end());
    }
    sort_unique(next);
    // A state that comes again has survived one character more than this level may.
    if (std::erase_if(next, [&](Id state) { return !reached.insert(state).second; })) can_be_exact = false;
    if (next.empty()) return {kAnyLength};
  }
  return {length};
}

Survivals::Successors Survivals::find_successors(Id start, Id char_class) {
  bool can_finish = false;
  std::vector<Id> ends;
  // Each pair is a state, and what is left of the character.
  std::vector<IdPair> pairs{{start, characters_[char_class]}};
  for (size_t at = 0; at < pairs.size(); ++at) {
    const auto [state, character] = pairs[at];
    for (uint8_t byte : arena_.distinct_bytes(state, character)) {
      const Id rest = arena_.step(character, byte);
      if (rest == Arena::kNothing) continue;
      const Id next = arena_.step(state, byte);
      if (next == Arena::kNothing) return {};
      can_finish = can_finish || arena_.nullable(next);
      if (rest == Arena::kEpsilon) {
        ends.push_back(next);
      } else if (std::ranges::find(pairs, IdPair{next, rest}) == pairs.end()) {
        pairs.push_back({next, rest});
      }
    }
  }
  sort_unique(ends);
  return {lists_.intern(ends), can_finish};
}

bool Survivals::dies_at_once(Id state, Id char_class) {
  const Id character = characters_[char_class];
  return std::ranges::all_of(arena_.distinct_bytes(state, character), [&](uint8_t byte) {
    return arena_.step(character, byte) == Arena::kNothing || arena_.step(state, byte) == Arena::kNothing;
  });
}

}  // namespace constrain
