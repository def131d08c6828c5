// The Python module. Everything that comes from Python is checked here, so the engine can trust its
// arguments.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "interpreter.hpp"
#include "matcher.hpp"

namespace nb = nanobind;
using namespace constrain;
using namespace nb::literals;

namespace {

using LimitValues = std::tuple<size_t, size_t, size_t, size_t>;
using MemberValues = std::tuple<Id, Id, bool, std::vector<Id>>;
using Count = std::optional<uint32_t>;

std::string_view view(nb::handle text) {
  if (!nb::isinstance<nb::bytes>(text)) throw std::invalid_argument("expected bytes; encode a str first");
  const auto bytes = nb::borrow<nb::bytes>(text);
  return {bytes.c_str(), bytes.size()};
}

nb::bytes to_bytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }
Limits to_limits(const LimitValues& values) {
  return std::apply([](auto... each) { return Limits{each...}; }, values);
}

std::vector<std::string_view> views(const std::vector<nb::bytes>& texts) {
  std::vector<std::string_view> all;
  for (const nb::bytes& text : texts) all.push_back(view(text));
  return all;
}

// The caller's mask, borrowed through the buffer protocol for the length of a call.
class MaskBuffer {
 public:
  MaskBuffer(nb::handle out, size_t words) {
    if (PyObject_GetBuffer(out.ptr(), &buffer_, PyBUF_WRITABLE | PyBUF_FORMAT | PyBUF_C_CONTIGUOUS) != 0) {
      PyErr_Clear();
      throw std::invalid_argument(
          "the mask must be a writable, contiguous int32 array; for a CPU tensor, pass its .numpy()");
    }
    const std::string_view format = buffer_.format ? buffer_.format : "B";
    const bool is_int32 = buffer_.itemsize == 4 && format.find_first_not_of("@=<iIlL") == format.npos;
    const auto size = static_cast<size_t>(buffer_.len);
    if (is_int32 && size == 4 * words && reinterpret_cast<uintptr_t>(buffer_.buf) % 4 == 0) return;
    PyBuffer_Release(&buffer_);
    throw std::invalid_argument(!is_int32           ? "the mask must be an array of int32"
                                : size != 4 * words ? "the mask must have " + std::to_string(words) +
                                                          " words, not " + std::to_string(size / 4)
                                                    : "the mask must be aligned to 4 bytes");
  }
  ~MaskBuffer() { PyBuffer_Release(&buffer_); }
  MaskBuffer(const MaskBuffer&) = delete;

  uint32_t* words() const { return static_cast<uint32_t*>(buffer_.buf); }

 private:
  Py_buffer buffer_;
};

Id checked_token(const Matcher& matcher, int64_t token) {
  if (token >= 0 && token < matcher.vocabulary().size) return static_cast<Id>(token);
  throw std::invalid_argument("token id " + std::to_string(token) + " is outside the vocabulary of " +
                              std::to_string(matcher.vocabulary().size));
}

// The engine's arena, locked, once these patterns are known to be its own.
class LockedArena {
 public:
  explicit LockedArena(Engine& engine, Ids patterns = {}) : guard_(engine.mutex), arena_(engine.arena) {
    for (Id pattern : patterns) {
      if (pattern >= arena_.size()) throw std::invalid_argument("no such pattern");
    }
  }
  LockedArena(Engine& engine, std::initializer_list<Id> patterns) : LockedArena(engine, Ids(patterns)) {}
  Arena* operator->() { return &arena_; }

 private:
  std::lock_guard<Mutex> guard_;
  Arena& arena_;
};

void bind_vocabulary(nb::module_& module) {
  nb::class_<Vocabulary>(module, "Vocabulary")
      .def(
          "__init__",
          [](Vocabulary* self, const std::vector<nb::bytes>& tokens, std::vector<Id> eos,
             const std::vector<Id>& special, uint32_t size) {
            if (size >= kSpecialToken - 1) throw std::invalid_argument("the vocabulary is too large");
            const std::vector<std::string_view> spellings = views(tokens);
            new (self) Vocabulary({spellings.begin(), spellings.end()}, std::move(eos), special, size);
          },
          "tokens"_a, "eos_ids"_a, "special_ids"_a, "size"_a)
      .def_ro("longest", &Vocabulary::longest)
      .def(
          "starting_with",
          [](const Vocabulary& self, nb::handle prefix) { return self.starting_with(view(prefix)); },
          "prefix"_a.none())
      .def(
          "split",
          [](const Vocabulary& self, nb::handle text) {
            std::vector<Id> ids;
            return self.split(view(text), ids) ? std::optional(ids) : std::nullopt;
          },
          "data"_a.none());
}

void bind_patterns(nb::class_<Engine>& engine) {
  engine.def("literal", [](Engine& self, nb::handle text) { return LockedArena(self)->literal(view(text)); })
      .def("escape", [](Engine& self, nb::handle text) { return LockedArena(self)->escape(view(text)); })
      .def("chars", [](Engine& self, const CharRanges& ranges) { return LockedArena(self)->chars(ranges); })
      .def("byte_range",
           [](Engine& self, uint8_t low, uint8_t high) {
             return LockedArena(self)->byte_set((~ByteSet() << low) & (~ByteSet() >> (255u - high)));
           })
      .def("options",
           [](Engine& self, const std::vector<nb::bytes>& texts) {
             return LockedArena(self)->options(views(texts));
           })
      .def("substring",
           [](Engine& self, const std::vector<nb::bytes>& chunks) {
             return LockedArena(self)->substring(views(chunks));
           })
      .def("digit_multiple",
           [](Engine& self, uint32_t modulus) {
             if (modulus == 0) throw std::invalid_argument("the modulus must be positive");
             return LockedArena(self)->digit_multiple(modulus);
           })
      .def("sequence",
           [](Engine& self, const std::vector<Id>& parts) {
             LockedArena arena(self, parts);
             Id chain = Arena::kEpsilon;
             for (auto part = parts.rbegin(); part != parts.rend(); ++part)
               chain = arena->concat(*part, chain);
             return chain;
           })
      .def("choice",
           [](Engine& self, const std::vector<Id>& parts) { return LockedArena(self, parts)->any_of(parts); })
      .def("intersection",
           [](Engine& self, const std::vector<Id>& parts) {
             if (parts.empty()) throw std::invalid_argument("an intersection needs a part");
             return LockedArena(self, parts)->all_of(parts);
           })
      .def("difference",
           [](Engine& self, Id base, Id excluded) {
             return LockedArena(self, {base, excluded})->minus(base, excluded);
           })
      .def(
          "length",
          [](Engine& self, Id body, uint32_t low, Count high, Id character) {
            LockedArena arena(self, {body, character});
            return arena->length(body, low, high.value_or(kUnbounded),
                                 arena->repeat(character, 0, kUnbounded));
          },
          "body"_a, "low"_a, "high"_a.none(), "character"_a)
      .def(
          "repeat",
          [](Engine& self, Id body, uint32_t low, Count high) {
            return LockedArena(self, {body})->repeat(body, low, high.value_or(kUnbounded));
          },
          "body"_a, "low"_a, "high"_a.none());
}

void bind_engine(nb::module_& module) {
  nb::class_<Engine> engine(module, "Engine", nb::is_weak_referenceable());
  engine
      .def(
          "__init__",
          [](Engine* self, std::shared_ptr<const Vocabulary> vocabulary, const LimitValues& limits,
             size_t budget) { new (self) Engine(std::move(vocabulary), to_limits(limits), budget); },
          "vocabulary"_a, "limits"_a, "split_budget"_a)
      .def("set_limits",
           [](Engine& self, const LimitValues& limits) { LockedArena(self)->limits = to_limits(limits); })
      .def("lock", [](Engine& self) { self.mutex.lock(); })
      .def("unlock", [](Engine& self) { self.mutex.unlock(); })
      .def("arena_bytes", [](Engine& self) { return LockedArena(self)->bytes(); })
      .def("split_bytes",
           [](Engine& self) {
             const std::lock_guard guard(self.mutex);
             return self.split_bytes();
           })
      .def("walk_counts",
           [](Engine& self) {
             const std::lock_guard guard(self.mutex);
             return std::tuple(self.counts.walks, self.counts.dense_walks, self.counts.nodes_visited);
           })
      .def("is_live",
           [](Engine& self, Id pattern) { return LockedArena(self, {pattern})->is_satisfiable(pattern); })
      .def("matches",
           [](Engine& self, Id state, nb::handle text) {
             LockedArena arena(self, {state});
             for (char byte : view(text)) state = arena->step(state, static_cast<uint8_t>(byte));
             return arena->nullable(state);
           })
      .def("list_texts",
           [](Engine& self, Id pattern, size_t at_most) -> std::optional<std::vector<nb::bytes>> {
             const auto texts = LockedArena(self, {pattern})->list_texts(pattern, at_most);
             if (!texts) return std::nullopt;
             std::vector<nb::bytes> all;
             for (const std::string& text : *texts) all.push_back(to_bytes(text));
             return all;
           });
  bind_patterns(engine);
}

Grammar& unfinished(CompiledGrammar& compiled) {
  if (compiled.is_ready) throw std::invalid_argument("the grammar is finished");
  return compiled.grammar;
}

void bind_grammar(nb::module_& module) {
  using Kind = Part::Kind;
  nb::class_<CompiledGrammar>(module, "Grammar")
      .def(nb::init<std::shared_ptr<Engine>>())
      .def("add_terminal",
           [](CompiledGrammar& self, Id pattern) {
             const LockedArena arena(*self.engine, {pattern});
             unfinished(self).add({.kind = Kind::Terminal, .detail = pattern});
           })
      .def("add_mark",
           [](CompiledGrammar& self, Id mark) {
             unfinished(self).add({.kind = Kind::Event, .detail = mark & ~(kSpecialToken | kTrigger)});
           })
      .def("add_trigger",
           [](CompiledGrammar& self, Id pattern) {
             const LockedArena arena(*self.engine, {pattern});
             unfinished(self).add({.kind = Kind::Event, .detail = pattern | kTrigger});
           })
      .def("add_special",
           [](CompiledGrammar& self, Id token) {
             if (token >= self.engine->vocabulary->size) throw std::invalid_argument("no such token");
             unfinished(self).add({.kind = Kind::Event, .detail = token | kSpecialToken});
           })
      .def("add_sequence",
           [](CompiledGrammar& self, std::vector<Id> parts) {
             unfinished(self).add({Kind::Sequence, std::move(parts)});
           })
      .def("add_choice",
           [](CompiledGrammar& self, std::vector<Id> parts) {
             unfinished(self).add({Kind::Choice, std::move(parts)});
           })
      .def(
          "add_repeat",
          [](CompiledGrammar& self, Id body, uint32_t low, Count high) {
            unfinished(self).add(
                {.kind = Kind::Repeat, .children = {body}, .low = low, .high = high.value_or(kUnbounded)});
          },
          "body"_a, "low"_a, "high"_a.none())
      .def(
          "add_members",
          [](CompiledGrammar& self, const std::vector<MemberValues>& values, uint32_t named_count, Id opener,
             Id separator, bool ordered, uint32_t low, Count high) {
            std::vector<Member> members;
            std::vector<Id> keys;
            for (const auto& [key, value, required, needs] : values) {
              members.push_back({key, value, required, needs});
              keys.push_back(key);
            }
            if (named_count > members.size()) throw std::invalid_argument("too few members");
            const LockedArena arena(*self.engine, keys);
            unfinished(self).add(Members(std::move(members), named_count, opener, separator, ordered, low,
                                         high.value_or(kUnbounded)));
          },
          "members"_a, "named_count"_a, "opener"_a, "separator"_a, "ordered"_a, "low"_a, "high"_a.none())
      .def("finish", [](CompiledGrammar& self) {
        const std::lock_guard guard(self.engine->mutex);
        return self.is_ready = unfinished(self).finish(self.engine->arena);
      });
}

void bind_matcher(nb::module_& module) {
  nb::class_<Matcher>(module, "Matcher")
      .def(nb::init<std::shared_ptr<CompiledGrammar>>())
      .def(nb::init<const Matcher&>())
      .def(
          "fill_mask",
          [](Matcher& self, nb::handle out) {
            const MaskBuffer mask(out, self.vocabulary().mask_words);
            // Writing a known mask takes less time than handing over the GIL.
            if (self.fill_known_mask(mask.words())) return;
            const WithoutGil unlocked;
            self.fill_mask(mask.words());
          },
          "out"_a.none())
      .def(
          "fill_mask_after",
          [](Matcher& self, nb::handle prefix, nb::handle out) {
            const MaskBuffer mask(out, self.vocabulary().mask_words);
            const std::string_view bytes = view(prefix);
            const WithoutGil unlocked;
            self.fill_mask_after(bytes, mask.words());
          },
          "prefix"_a.none(), "out"_a.none())
      .def(
          "accept", [](Matcher& self, int64_t token) { return self.accept(checked_token(self, token)); },
          "token"_a)
      .def(
          "allows", [](Matcher& self, int64_t token) { return self.allows(checked_token(self, token)); },
          "token"_a)
      .def(
          "accept_bytes", [](Matcher& self, nb::handle text) { return self.accept_bytes(view(text)); },
          "data"_a.none())
      .def(
          "viable_length", [](Matcher& self, nb::handle text) { return self.viable_length(view(text)); },
          "data"_a.none())
      .def("can_end", &Matcher::can_end)
      .def("must_end", &Matcher::must_end)
      .def("forced_bytes", [](Matcher& self) { return to_bytes(self.forced_bytes()); })
      .def("rollback", &Matcher::rollback)
      .def("completion", &Matcher::completion)
      .def("marks_here", &Matcher::marks_here)
      .def("commit", [](Matcher& self, Id mark) { return self.commit(mark & ~(kSpecialToken | kTrigger)); })
      .def("transcript",
           [](const Matcher& self) {
             const auto [text, specials] = self.transcript();
             return std::pair(to_bytes(text), specials);
           })
      .def(
          "marks_and_offsets",
          [](Matcher& self) {
            std::vector<std::pair<Id, uint32_t>> marks;
            for (const auto [mark, offset] : self.marks_and_offsets()) marks.emplace_back(mark, offset);
            return marks;
          },
          nb::call_guard<WithoutGil>());

  module.def(
      "fill_masks",
      [](const std::vector<Matcher*>& matchers, nb::handle out) {
        const size_t words = matchers.empty() || !matchers[0] ? 0 : matchers[0]->vocabulary().mask_words;
        for (const Matcher* matcher : matchers) {
          if (!matcher || matcher->vocabulary().mask_words != words)
            throw std::invalid_argument("the matchers' masks differ in size");
        }
        const MaskBuffer masks(out, words * matchers.size());
        const WithoutGil unlocked;
        for (size_t row = 0; row < matchers.size(); ++row) {
          uint32_t* const mask = masks.words() + row * words;
          if (!matchers[row]->fill_known_mask(mask)) matchers[row]->fill_mask(mask);
        }
      },
      "matchers"_a, "out"_a.none());
}

}  // namespace

NB_MODULE(_engine, module) {
  // Caches at module level live until the interpreter exits, which is no leak.
  nb::set_leak_warnings(false);
  cooperate_with_python();
  module.attr("SPECIAL_TOKEN") = kSpecialToken;
  bind_vocabulary(module);
  bind_engine(module);
  bind_grammar(module);
  bind_matcher(module);
}
