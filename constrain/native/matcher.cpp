#include "matcher.hpp"

#include "completion.hpp"
#include "derivation.hpp"

namespace constrain {
namespace {

// A count such as a{1000000000} must not turn into a string of that size.
constexpr size_t kMostForcedBytes = 1 << 20;

bool waits_for_special(const Position& position) {
  return std::ranges::any_of(position.events, [](IdPair event) { return event.first & kSpecialToken; });
}

}  // namespace

Matcher::Matcher(std::shared_ptr<CompiledGrammar> compiled) : compiled_(std::move(compiled)) {
  const auto guard = lock();
  cache_ = compiled_->parse_cache();
  push({cache_->parser.start(), 0});
}

Matcher::Matcher(const Matcher& other) : compiled_(other.compiled_), cache_(other.cache_) {
  const auto guard = lock();
  entries_ = other.entries_;
  text_ = other.text_;
  find_recipe();
}

void Matcher::push(const Entry& entry) {
  entries_.push_back(entry);
  find_recipe();
}

Position& Matcher::load() {
  cache_->parser.load(entries_.back().position, scratch_);
  return scratch_;
}

bool Matcher::is_eos(Id token) const { return std::ranges::count(vocabulary().eos_ids, token) > 0; }

bool Matcher::waits_for(Id event) { return std::ranges::count(load().events, event, &IdPair::first) > 0; }

bool Matcher::fill_known_mask(uint32_t* mask) const {
  const MaskRecipe* recipe = recipe_;
  return recipe && recipe->write({mask, vocabulary().mask_words});
}

void Matcher::fill_mask(uint32_t* mask) {
  const auto guard = lock();
  cache_->masker.fill(compiled_->engine->splits(), entries_.back().position, mask);
  find_recipe();
}

void Matcher::fill_mask_after(std::string_view prefix, uint32_t* mask) {
  const auto guard = lock();
  cache_->masker.fill_after(prefix, entries_.back().position, mask);
}

bool Matcher::allows(Id token) {
  const auto guard = lock();
  if (!vocabulary().is_ordinary(token))
    return waits_for(token | kSpecialToken) || (is_eos(token) && load().can_end);
  const std::string& bytes = vocabulary().tokens[token];
  return cache_->parser.advance(load(), bytes) == bytes.size();
}

size_t Matcher::viable_length(std::string_view bytes) {
  const auto guard = lock();
  return cache_->parser.advance(load(), bytes);
}

bool Matcher::can_end() const {
  const auto guard = lock();
  return cache_->parser.can_end(entries_.back().position);
}

ByteSet Matcher::next_bytes(const Position& position) {
  ByteSet bytes;
  for (const Thread& thread : position.threads) bytes |= compiled_->engine->arena.next_bytes(thread.state);
  return bytes;
}

bool Matcher::must_end() {
  const auto guard = lock();
  const Position& position = load();
  return position.can_end && !waits_for_special(position) && next_bytes(position).none();
}

std::string Matcher::forced_bytes() {
  const auto guard = lock();
  std::string forced;
  for (Position& position = load();
       !position.can_end && !waits_for_special(position) && forced.size() < kMostForcedBytes;) {
    const ByteSet bytes = next_bytes(position);
    if (bytes.count() != 1) break;
    size_t byte = 0;
    while (!bytes[byte]) ++byte;
    forced += static_cast<char>(byte);
    cache_->parser.advance(position, std::string_view(&forced.back(), 1));
  }
  return forced;
}

std::vector<Id> Matcher::completion() {
  const auto guard = lock();
  return find_completion(cache_->parser, entries_.back().position);
}

std::vector<Id> Matcher::marks_here() {
  const auto guard = lock();
  std::vector<Id> marks;
  for (const auto [event, kernel] : load().events) {
    if (!(event & (kSpecialToken | kTrigger))) marks.push_back(event);
  }
  sort_unique(marks);
  return marks;
}

bool Matcher::push_bytes(std::string_view bytes) {
  if (cache_->parser.advance(load(), bytes) < bytes.size()) return false;
  const Id position = cache_->parser.intern(scratch_);
  text_ += bytes;
  push({position, size32(text_)});
  return true;
}

bool Matcher::push_event(Id event) {
  Position next;
  if (!cache_->parser.take_event(load(), event, next)) return false;
  push({cache_->parser.intern(next), size32(text_), event});
  return true;
}

bool Matcher::accept(Id token) {
  const auto guard = lock();
  if (vocabulary().is_ordinary(token)) return push_bytes(vocabulary().tokens[token]);
  // An EOS that the grammar itself asks for is a token like any other.
  if (push_event(token | kSpecialToken)) return true;
  if (!is_eos(token) || !load().can_end) return false;
  push({cache_->parser.intern({{}, {}, true}), size32(text_)});
  return true;
}

bool Matcher::accept_bytes(std::string_view bytes) {
  const auto guard = lock();
  return push_bytes(bytes);
}

bool Matcher::commit(Id mark) {
  const auto guard = lock();
  return push_event(mark);
}

bool Matcher::rollback(size_t steps) {
  const auto guard = lock();
  if (steps >= entries_.size()) return false;
  entries_.resize(entries_.size() - steps);
  text_.resize(entries_.back().text_size);
  find_recipe();
  return true;
}

std::pair<std::string, std::vector<std::pair<Id, uint32_t>>> Matcher::transcript() const {
  const auto guard = lock();
  std::vector<std::pair<Id, uint32_t>> specials;
  for (const Entry& entry : entries_) {
    if (entry.event != kNone && (entry.event & kSpecialToken))
      specials.emplace_back(entry.event & ~kSpecialToken, entry.text_size);
  }
  return {text_, specials};
}

std::vector<IdPair> Matcher::marks_and_offsets() {
  const auto guard = lock();
  Derivation derivation(compiled_->engine->arena, compiled_->grammar);
  for (size_t at = 0; const Entry& entry : entries_) {
    for (; at < entry.text_size; ++at) derivation.take_byte(static_cast<uint8_t>(text_[at]));
    if (entry.event != kNone) derivation.take_event(entry.event);
  }
  return derivation.marks_and_offsets();
}

}  // namespace constrain
