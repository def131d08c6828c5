#include "slices.hpp"

namespace constrain {
namespace {

// Few tokens are longer, so lengths are told apart only up to here.
constexpr uint8_t kLongestTracked = 32;
constexpr uint8_t kAnyLength = kLongestTracked + 1;
constexpr uint8_t kNotInSlice = UINT8_MAX;
constexpr uint8_t kShortestWorthwhile = 2;
constexpr size_t kMostStatePairs = 512;

// Narrowest first; the first class lies within all the others.
const CharRanges kClasses[] = {
    {{'a', 'z'}},
    {{'a', 'z'}, {'A', 'Z'}},
    {{'a', 'z'}, {'A', 'Z'}, {' ', ' '}},
    // Letters with the rest of Unicode, but for its spaces.
    {{'a', 'z'},
     {'A', 'Z'},
     {0xA1, 0x167F},
     {0x1681, 0x1FFF},
     {0x2060, 0x2FFF},
     {0x3001, 0xFEFE},
     {0xFF00, 0x10FFFF}},
    {{'a', 'z'}, {'A', 'Z'}, {' ', ' '}, {0xA0, 0x2027}, {0x202A, 0x10FFFF}},
    // What needs no escape in a JSON string and ends no line.
    {{' ', '!'}, {'#', '['}, {']', 0x2027}, {0x202A, 0x10FFFF}},
};

std::vector<Id> common_first_bytes(const Trie& trie) {
  constexpr size_t kFewestTokens = 256;
  std::vector<Id> nodes;
  for (Id node = trie.nodes[Trie::kRoot].children; node < trie.nodes[Trie::kRoot].children_end; ++node) {
    if (trie.labels[node] < 0x80 && trie.past(node).size() >= kFewestTokens) nodes.push_back(node);
  }
  return nodes;
}

}  // namespace

WholeSlices::WholeSlices(Arena& arena, const Vocabulary& vocabulary)
    : from_start(arena, vocabulary, vocabulary.trie, {Trie::kRoot}),
      after_first_byte(arena, vocabulary, vocabulary.trie, common_first_bytes(vocabulary.trie)) {
  const Trie& trie = vocabulary.trie;
  if (trie.suffixes.size() < Slices::kFewestTokens) return;
  // Each takes milliseconds, which no mask in the middle of a text should have to wait for.
  from_start.build_all();
  after_first_byte.build_all();
  for (Id node : common_first_bytes(trie)) {
    std::vector<uint32_t>& tokens = beginning_with[trie.labels[node]];
    tokens.resize(vocabulary.mask_words);
    for (const Suffix& suffix : trie.past(node)) set_bit(tokens.data(), suffix.token);
  }
}

Slices::Slices(Arena& arena, const Vocabulary& vocabulary, const Trie& trie, std::vector<Id> roots)
    : arena_(arena),
      vocabulary_(vocabulary),
      trie_(trie),
      roots_(std::move(roots)),
      slices_(std::size(kClasses)) {
  for (size_t at = 0; at < slices_.size(); ++at) {
    slices_[at].pattern = arena.repeat(arena.chars(kClasses[at]), 0, kUnbounded);
  }
}

void Slices::build_all() {
  for (Slice& slice : slices_) build(slice);
}

std::optional<Slices::Shortcut> Slices::find(Id state) {
  const uint8_t ceiling = arena_.only_byte(state) < 0 ? safe_length(state, slices_[0].pattern) : 0;
  if (ceiling < kShortestWorthwhile) return std::nullopt;
  std::optional<Shortcut> best;
  uint32_t most = 0;
  for (auto slice = slices_.rbegin(); slice != slices_.rend(); ++slice) {
    if (!slice->longest_below.empty() && slice->count_up_to_length[ceiling] <= most) continue;
    const uint8_t length = safe_length(state, slice->pattern);
    if (length < kShortestWorthwhile) continue;
    if (slice->longest_below.empty()) build(*slice);
    if (slice->count_up_to_length[length] <= most) continue;
    most = slice->count_up_to_length[length];
    best = {slice->up_to_length[length].data(), slice->longest_below.data(), length, slice->pattern};
    if (length == ceiling) break;
  }
  return best;
}

// A length up to which every prefix of a text of `pattern` keeps `state` alive and unfinished.
uint8_t Slices::safe_length(Id state, Id pattern) {
  Interner<IdPair> pairs;
  pairs.intern({state, pattern});
  Id at = 0;
  for (uint8_t length = 0; length < kLongestTracked; ++length) {
    for (const Id level_end = size32(pairs); at < level_end; ++at) {
      const auto [own, guide] = pairs[at];
      for (uint8_t byte : arena_.distinct_bytes(own, guide)) {
        const Id next_guide = arena_.step(guide, byte);
        if (next_guide == Arena::kNothing) continue;
        const Id next = arena_.step(own, byte);
        if (next == Arena::kNothing || next == Arena::kEpsilon || pairs.size() > kMostStatePairs)
          return length;
        pairs.intern({next, next_guide});
      }
    }
    if (at == pairs.size()) return kAnyLength;
  }
  return kLongestTracked;
}

void Slices::build(Slice& slice) {
  Slice built{slice.pattern,
              std::vector<uint8_t>(trie_.nodes.size(), kNotInSlice),
              {kAnyLength + 1, std::vector<uint32_t>(vocabulary_.mask_words)},
              std::vector<uint32_t>(kAnyLength + 1)};
  for (Id root : roots_) summarise(built, root, slice.pattern, 0);
  // Length 0 is the tokens that end at the root, which are no part of this.
  for (size_t length = 2; length <= kAnyLength; ++length) {
    built.count_up_to_length[length] += built.count_up_to_length[length - 1];
    for (size_t word = 0; word < vocabulary_.mask_words; ++word) {
      built.up_to_length[length][word] |= built.up_to_length[length - 1][word];
    }
  }
  slice = std::move(built);
  bytes_ += trie_.nodes.size() + size_t{4} * vocabulary_.mask_words * (kAnyLength + 1);
}

uint8_t Slices::summarise(Slice& slice, Id node, Id state, uint32_t depth) {
  const auto length = static_cast<uint8_t>(std::min<uint32_t>(depth, kAnyLength));
  for (const Suffix& suffix : trie_.ending_at(node)) set_bit(slice.up_to_length[length].data(), suffix.token);
  slice.count_up_to_length[length] += size32(trie_.ending_at(node));
  uint8_t longest = length;
  for (Id child = trie_.nodes[node].children; child < trie_.nodes[node].children_end; ++child) {
    const Id next = arena_.step(state, trie_.labels[child]);
    longest =
        std::max(longest, next == Arena::kNothing ? kNotInSlice : summarise(slice, child, next, depth + 1));
  }
  return slice.longest_below[node] = longest;
}

}  // namespace constrain
