// What grammars share, and what the matchers of one grammar share.
//
// The caches are lazy, so every read may write: `Engine::mutex` guards the engine and all that is built on
// it. Ids cannot be evicted singly, so a full cache is dropped whole: splits at once, a parser or an arena by
// giving newcomers a fresh one, while reference counts keep the old one for its users.
#pragma once

#include <mutex>

#include "masker.hpp"

namespace constrain {

// Nobody waits for this while holding the GIL, so the two cannot deadlock, and a long walk stalls no other
// Python.
class Mutex {
 public:
  static inline void (*wait_for)(std::mutex&) = [](std::mutex& busy) { busy.lock(); };

  void lock() {
    if (!mutex_.try_lock()) wait_for(mutex_);
  }
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

class Engine {
  Trimmer trimmer_;  // First, so that it goes last.

 public:
  Engine(std::shared_ptr<const Vocabulary> tokens, const Limits& limits, size_t split_budget);
  ~Engine() { trimmer_.freed_bytes = arena.bytes() + split_bytes(); }

  // Whatever an earlier result pointed to may be gone after this call.
  Splits& splits();
  size_t split_bytes() const { return splits_ ? splits_->bytes() : 0; }

  Mutex mutex;
  const std::shared_ptr<const Vocabulary> vocabulary;
  Arena arena;
  WalkCounts counts;

 private:
  size_t split_budget_;
  WholeSlices whole_slices_;
  std::unique_ptr<Splits> splits_;
};

struct ParseCache {
  ParseCache(Engine& engine, Grammar& grammar)
      : parser(engine.arena, grammar), masker(parser, *engine.vocabulary) {}

  Parser parser;
  Masker masker;
};

class CompiledGrammar {
 public:
  explicit CompiledGrammar(std::shared_ptr<Engine> shared) : engine(std::move(shared)) {}
  CompiledGrammar(const CompiledGrammar&) = delete;

  std::shared_ptr<ParseCache> parse_cache() {
    constexpr size_t kMostParserBytes = 32 << 20;
    if (!is_ready) throw std::invalid_argument("the grammar is unfinished, or matches nothing");
    if (!cache_ || cache_->parser.bytes() > kMostParserBytes)
      cache_ = std::make_shared<ParseCache>(*engine, grammar);
    return cache_;
  }

  const std::shared_ptr<Engine> engine;
  Grammar grammar;
  bool is_ready = false;

 private:
  std::shared_ptr<ParseCache> cache_;
};

}  // namespace constrain
