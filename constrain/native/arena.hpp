// Byte regexes that are their own automaton.
//
// Patterns are interned, and stepping a pattern over a byte gives another pattern (its Brzozowski
// derivative), so a pattern's id is also a DFA state. States and transitions are built on first use, and are
// shared by every grammar in the arena.
//
// Invariant: `step` returns kNothing exactly when no text can follow. Only intersections, differences and
// lengths can be empty without looking it; they are "doubtful" until a search has settled them.
#pragma once

#include <array>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tables.hpp"
#include "word_list.hpp"

namespace constrain {

using CharRanges = std::vector<std::pair<uint32_t, uint32_t>>;

// Where any byte would do, filler should be readable: letters, then digits, then the rest.
inline constexpr auto kPreferredBytes = [] {
  std::array<uint8_t, 256> bytes{};
  std::array<bool, 256> listed{};
  size_t count = 0;
  for (const auto& [low, high] :
       {std::pair<size_t, size_t>{'a', 'z'}, {'0', '9'}, {'A', 'Z'}, {'!', 255}, {0, ' '}}) {
    for (size_t byte = low; byte <= high; ++byte) {
      if (!std::exchange(listed[byte], true)) bytes[count++] = static_cast<uint8_t>(byte);
    }
  }
  return bytes;
}();

// A coarse set of bytes, with one bit for each kind.
using ByteKinds = uint8_t;
inline constexpr ByteKinds kControlBytes = 1, kQuote = 2, kEveryKind = 0xFF;

constexpr ByteKinds kind_of(uint8_t byte) {
  if (byte < ' ') return kControlBytes;
  if (byte == '"') return kQuote;
  if (byte >= 'a' && byte <= 'z') return 4;
  if (byte >= 'A' && byte <= 'Z') return 8;
  if (byte >= '0' && byte <= '9') return 16;
  return byte >= 0x80 ? 32 : 64;
}

class Arena {
 public:
  static constexpr Id kNothing = 0;
  static constexpr Id kEpsilon = 1;

  // Bytes outside `alphabet` match nowhere, since no token could spell them.
  Arena(const ByteSet& alphabet, const Limits& first_limits);

  // Building patterns: arena.cpp, counts.cpp and utf8.cpp.
  Id byte_set(ByteSet bytes);
  Id literal(std::string_view bytes);
  // A literal that counts as one character.
  Id escape(std::string_view bytes);
  Id chars(const CharRanges& ranges);
  Id options(std::vector<std::string_view> words);
  Id substring(const std::vector<std::string_view>& chunks);
  Id digit_multiple(uint32_t modulus, uint32_t remainder = 0);
  Id concat(Id head, Id tail);
  Id any_of(std::vector<Id> patterns);
  Id all_of(std::vector<Id> patterns);
  Id repeat(Id body, uint32_t low, uint32_t high);
  Id minus(Id base, Id excluded);
  // The matches of `body` that have this many characters. `characters` matches any number of them.
  Id length(Id body, uint32_t low, uint32_t high, Id characters);
  // `minus` for a finite set of words and an open-ended base. It is never doubtful, and `relax` takes it
  // apart.
  Id except_words(Id base, Id words);

  // A union of literals and one more, shaped as a trie so that adding a word copies only its path.
  Id with_word(Id words, std::string_view word);

  // The base and the words of an `except_words` state; any other state, and kNothing.
  IdPair relax(Id state) const;
  // A state that acts like this one for `horizon` bytes, with counts beyond the horizon dropped.
  Id clamp_counts(Id state, uint32_t horizon);

  // Running them: derivative.cpp.
  Id step(Id state, uint8_t byte) {
    const Id next = derive(state, byte);
    return states_[next].liveness == Liveness::Live || is_live(next) ? next : kNothing;
  }
  bool nullable(Id state) const { return states_[state].nullable; }
  // The one byte that can come next, as in a literal; -1 if there may be others.
  int only_byte(Id state) const { return states_[state].only_byte; }
  // Whether the state is a union of literals, and so matches few texts.
  bool only_literals(Id state) const { return states_[state].only_literals; }
  // No match holds a byte of another kind, and none ends with one.
  ByteKinds kinds(Id state) const { return states_[state].kinds; }
  ByteKinds last_kinds(Id state) const { return states_[state].last_kinds; }
  ByteSet next_bytes(Id state);
  // One byte of each class of bytes that neither state tells apart, in the order of `kPreferredBytes`.
  const std::vector<uint8_t>& distinct_bytes(Id state, Id other);

  // Searching them: search.cpp.
  bool is_live(Id state);
  // The same for a whole pattern, when its grammar is built. Later searches may take many times as long.
  bool is_satisfiable(Id pattern);
  // The length of the shortest text that matches.
  uint32_t distance(Id state);
  // Whether some shortest text begins with this byte.
  bool is_nearer(Id state, uint8_t byte);
  // Whether endless texts follow every state on the way, until the match is over.
  bool is_open_ended(Id pattern);
  // False if there is one text, or if all texts share a long beginning.
  bool has_several_texts(Id state);
  std::optional<std::vector<std::string>> list_texts(Id pattern, size_t at_most);

  // Every loop that can run long calls this, at a point where an exception leaves the caches whole.
  void poll() {
    if (++steps_ % 1024 == 0 && interrupt_is_pending && interrupt_is_pending()) throw Interrupted();
  }

  size_t size() const { return states_.size(); }
  size_t bytes() const;

  Limits limits;

 private:
  enum class Kind : uint32_t {
    Nothing,
    Epsilon,
    Set,
    Concat,
    Any,
    All,
    Repeat,
    Minus,
    Except,
    Length,
    Words,
    Multiple
  };
  enum class Liveness : uint8_t { Live, Doubtful, Dead };
  enum class Answer : uint8_t { Unknown, Yes, No };

  // Set: a = byte set, b = whether it continues an escape. Concat, Minus, Except: a, b. Any, All: a = list.
  // Repeat: a = body, b to c times. Words: a = word list, b, c, d = its range. Multiple: a = modulus, b =
  // remainder so far. Length: a = body, b to c characters, d = the state of the characters, which is nullable
  // between two.
  struct Shape {
    Kind kind;
    Id a = 0, b = 0, c = 0, d = 0;
  };

  struct State {
    Id partition = 0;  // Until the row exists, these two lead every byte to an unknown transition.
    uint32_t row = 0;
    uint32_t shortest = 0;  // Exact if `plain`, else a lower bound.
    int16_t only_byte = -1;
    ByteKinds kinds = kEveryKind, last_kinds = kEveryKind;
    bool nullable = false;
    bool plain = true;
    bool only_literals = false;
    Liveness liveness = Liveness::Live;
    Answer open_ended = Answer::Unknown;
  };

  struct Profile {
    // Bounds on the characters in a match. Unless `gap` is 0 they are exact, and no two neighbouring lengths
    // of matches are further apart than `gap`.
    uint32_t fewest = 0, most = kUnbounded, gap = 0;
    uint32_t outline = 0;  // A hash that leaves the counts out.
    uint32_t counts = 0;   // A hash of the lower counts; 0 if nothing is counted.
  };

  using ClassMap = std::array<uint8_t, 256>;
  using Labels = std::array<uint16_t, 256>;

  Id make(const Shape& shape);
  State describe(const Shape& shape) const;
  Profile profile_of(const Shape& shape) const;
  bool surely_fits(const Shape& length) const;
  bool includes(Id whole, Id part);
  Id united(Id first, Id second);
  void unite_counts(std::vector<Id>& alternatives);
  Id without_counts(Id state);
  std::vector<Id> branches(Id state);
  Id words(Id list, WordList::Range range);
  Id add_word_list(WordList list);
  bool spellable(std::string_view bytes) const;
  void flatten(Kind kind, std::vector<Id>& patterns) const;
  Id utf8_tail(const CharRanges& ranges, uint32_t base, int length);
  Id by_next_byte(const std::vector<IdPair>& tails_and_bytes);

  Id derive(Id state, uint8_t byte) {
    const State& from = states_[state];
    const Id next = rows_[from.row + class_maps_[from.partition][byte]];
    return next != kNone ? next : add_transition(state, byte);
  }
  Id add_transition(Id state, uint8_t byte);
  Id derivative(Id state, uint8_t byte);
  Id partition_of(Id state);
  Id find_partition(Id state);
  Id partition_of_leaf(const Shape& shape);
  Id refine(std::span<Id> partitions);
  Id intern_partition(const Labels& labels);

  uint32_t work_left(Id state) const;
  Liveness settle(Id state);
  bool search_for_match(Id start);
  uint32_t find_distance(Id state);
  uint32_t search_for_distance(Id start);

  class Descent;
  class Search;

  ByteSet alphabet_;
  Interner<Shape> shapes_;
  Table<State> states_;
  Table<Profile> profiles_;
  Table<Id> rows_, uncounted_;
  ListInterner lists_;
  Interner<std::array<uint32_t, 8>> byte_sets_;
  std::array<Id, 256> single_bytes_;
  std::deque<WordList> word_lists_;
  size_t word_list_bytes_ = 0;

  // A partition groups the bytes that a state treats alike; a row has one transition for each class.
  // Partition 0 has one class, and partition `byte + 1` sets that byte apart.
  Interner<ClassMap> partitions_;
  std::vector<ClassMap> class_maps_;
  std::deque<std::vector<uint8_t>> representatives_;
  std::vector<Id> partition_of_set_;
  ListInterner refined_lists_;
  std::vector<Id> refinements_;

  Table<uint32_t> distances_;
  size_t bytes_at_last_refusal_ = 0;
  size_t steps_ = 0;
  size_t open_searches_ = 0, search_steps_left_ = 0;
  size_t depth_ = 0;
  uintptr_t stack_start_ = 0;
};

// Guards each recursion over a pattern against overflowing the stack.
class Arena::Descent {
 public:
  explicit Descent(Arena& arena) : depth_(arena.depth_) {
    // A bracket in the source is a few levels here.
    if (depth_ > 4 * arena.limits.nesting) throw LimitExceeded("nesting", "the depth of a regex");
    const auto here = reinterpret_cast<uintptr_t>(this);
    if (depth_ == 0) arena.stack_start_ = here;
    if (std::max(here, arena.stack_start_) - std::min(here, arena.stack_start_) > kMostStackBytes) {
      throw LimitExceeded(nullptr, "a regex is nested more deeply than the stack has room for");
    }
    ++depth_;
  }
  ~Descent() { --depth_; }
  Descent(const Descent&) = delete;

 private:
  static constexpr uintptr_t kMostStackBytes = 1 << 20;

  size_t& depth_;
};

}  // namespace constrain
