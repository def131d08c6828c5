#include "parser.hpp"

#include <tuple>

namespace constrain {
namespace {

constexpr size_t kThreadWords = sizeof(Thread) / sizeof(Id);

}  // namespace

Parser::Parser(Arena& arena, Grammar& grammar) : chart(arena, grammar), closure_(chart) {
  closure_.add_start();
  start_ = intern_closure();
}

Id Parser::intern(const Position& position) {
  words_.assign({position.can_end, size32(position.threads)});
  for (const Thread& thread : position.threads) {
    words_.insert(words_.end(),
                  {thread.state, static_cast<Id>(thread.recording), thread.text, thread.kernel});
  }
  for (const auto [event, kernel] : position.events) words_.insert(words_.end(), {event, kernel});
  if (bytes() > chart.arena.limits.grammar_bytes)
    throw LimitExceeded("grammar_bytes", "the memory of the parser");
  return positions_.intern(words_);
}

void Parser::load(Id id, Position& position) const {
  position.clear();
  append(id, position);
}

void Parser::append(Id id, Position& position) const {
  const Ids words = positions_[id];
  position.can_end = position.can_end || words[0];
  size_t at = 2;
  for (Id count = 0; count < words[1]; ++count, at += kThreadWords) {
    position.threads.push_back({words[at], Recording{words[at + 1]}, words[at + 2], words[at + 3]});
  }
  for (; at < words.size(); at += 2) position.events.push_back({words[at], words[at + 1]});
}

void Parser::gather(Id kernel) {
  const Ids words = kernels_[kernel];
  for (size_t at = 0; at < words.size(); at += 2) gathered_.push_back({words[at], words[at + 1]});
}

Id Parser::intern_gathered() {
  sort_unique(gathered_);
  words_.clear();
  for (const auto [frame, origin] : gathered_) words_.insert(words_.end(), {frame, origin});
  gathered_.clear();
  return kernels_.intern(words_);
}

Id Parser::expand(Id kernel) {
  if (memo_slot(expansions_, kernel, kNone) == kNone) {
    closure_.reset();
    for_each_item(kernel, [&](Item item) { closure_.add(item); });
    const Id position = intern_closure();
    expansions_[kernel] = position;
  }
  return expansions_[kernel];
}

Id Parser::intern_closure() {
  closure_.seal();
  expanded_.clear();
  expanded_.can_end = closure_.accepted != kNone;
  std::ranges::sort(closure_.scans, {}, &Scan::terminal);
  for_each_run(closure_.scans, std::mem_fn(&Scan::terminal), [&](auto run) {
    for (const auto& scan : run) gathered_.push_back({scan.item.frame, scan.item.origin});
    expanded_.threads.push_back({run[0].pattern, run[0].recording, 0, intern_gathered()});
  });
  std::ranges::sort(closure_.events, {}, &Event::id);
  for_each_run(closure_.events, std::mem_fn(&Event::id), [&](auto run) {
    for (const auto& event : run) gathered_.push_back({event.item.frame, event.item.origin});
    expanded_.events.push_back({run[0].id, intern_gathered()});
  });
  return intern(expanded_);
}

Id Parser::finished_kernel(const Thread& thread) {
  if (thread.recording == Recording::No) return thread.kernel;
  std::vector<IdPair> items;
  for_each_item(thread.kernel, [&](Item item) {
    items.push_back({chart.with_key_taken(item, thread.text).frame, item.origin});
  });
  gathered_ = std::move(items);
  return intern_gathered();
}

bool Parser::advance(const Position& from, uint8_t byte, Position& to) {
  to.clear();
  finished_.clear();
  for (Thread thread : from.threads) {
    thread.state = chart.arena.step(thread.state, byte);
    if (thread.state == Arena::kNothing) continue;
    if (thread.recording != Recording::No) thread.text = chart.extend_text(thread.text, byte);
    if (thread.state != Arena::kEpsilon) to.threads.push_back(thread);
    if (chart.arena.nullable(thread.state)) finished_.push_back(finished_kernel(thread));
  }
  if (finished_.size() > 1) {
    // Terminals that finish on the same byte share one closure, and so one row.
    for (Id kernel : finished_) gather(kernel);
    finished_ = {intern_gathered()};
  }
  if (!finished_.empty()) append(expand(finished_[0]), to);
  if (to.threads.size() > 1) merge_threads(to.threads);
  return !to.is_dead();
}

void Parser::merge_threads(std::vector<Thread>& threads) {
  if (threads.size() > chart.arena.limits.ambiguity)
    throw LimitExceeded("ambiguity", "the partial parses at one byte");
  sort_unique(threads);
  size_t kept = 0;
  const auto terminal = [](const Thread& thread) {
    return std::tuple(thread.state, thread.recording, thread.text);
  };
  for_each_run(threads, terminal, [&](auto run) {
    Thread merged = run[0];
    if (run.size() > 1) {
      for (const Thread& thread : run) gather(thread.kernel);
      merged.kernel = intern_gathered();
    }
    threads[kept++] = merged;
  });
  threads.resize(kept);
}

size_t Parser::advance(Position& position, std::string_view bytes) {
  for (size_t taken = 0; taken < bytes.size(); ++taken) {
    const bool alive = advance(position, static_cast<uint8_t>(bytes[taken]), stepped_);
    std::swap(position, stepped_);
    if (!alive) return taken;
  }
  return bytes.size();
}

bool Parser::take_event(const Position& from, Id event, Position& to) {
  to.clear();
  for (const auto [id, kernel] : from.events) {
    if (id == event) append(expand(kernel), to);
  }
  // Passing a mark drops the other parses, but their lazy terminals still win.
  for (const auto [id, kernel] : from.events) {
    if (!is_trigger(id) || (event & kSpecialToken)) continue;
    for (Thread& thread : to.threads) thread.state = chart.yielding_to(id, thread.state);
    std::erase_if(to.threads, [](const Thread& thread) { return thread.state == Arena::kNothing; });
  }
  merge_threads(to.threads);
  return !to.is_dead();
}

}  // namespace constrain
