// What grammars share, and what the matchers of one grammar share.
//
// The caches are lazy, so every read may write: `Engine::mutex` guards the engine and all that is built on
// it, but for the recipes of masks. Ids cannot be evicted singly, so a full cache is dropped whole. Splits go
// at once. A full parser or arena is replaced for new matchers, and lives on for those that use it.
#pragma once

#include <mutex>

#include "masker.hpp"

namespace constrain {

// A thread gives up the GIL before it waits for this, so the two cannot deadlock, and Python's other threads
// run during the wait.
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
  const std::shared_ptr<Splits>& splits();
  size_t split_bytes() const { return splits_->bytes(); }

  Mutex mutex;
  const std::shared_ptr<const Vocabulary> vocabulary;
  Arena arena;
  WalkCounts counts;

 private:
  size_t split_budget_;
  std::shared_ptr<Splits> splits_;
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
    if (!cache_ || cache_->parser.bytes() > kMostParserBytes || cache_->masker.is_full())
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
