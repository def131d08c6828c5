// One text under one grammar: a list of interned positions, so rollback pops and fork copies.
// Every method but `fill_known_mask` takes the engine's mutex, and none changes anything if it fails.
#pragma once

#include <atomic>

#include "engine.hpp"

namespace constrain {

class Matcher {
 public:
  explicit Matcher(std::shared_ptr<CompiledGrammar> compiled);
  Matcher(const Matcher& other);

  const Vocabulary& vocabulary() const { return *compiled_->engine->vocabulary; }

  // False, with nothing written, unless the mask of this position has been filled before.
  bool fill_known_mask(uint32_t* mask) const;
  void fill_mask(uint32_t* mask);
  void fill_mask_after(std::string_view prefix, uint32_t* mask);
  bool allows(Id token);
  size_t viable_length(std::string_view bytes);
  bool can_end() const;
  bool must_end();
  std::string forced_bytes();
  std::vector<Id> completion();
  std::vector<Id> marks_here();

  bool accept(Id token);
  bool accept_bytes(std::string_view bytes);
  bool commit(Id mark);
  // False if fewer steps were taken.
  bool rollback(size_t steps);

  // The ordinary bytes so far, and the special tokens with the offsets at which they came.
  std::pair<std::string, std::vector<std::pair<Id, uint32_t>>> transcript() const;
  // Offsets count a special token as one byte.
  std::vector<IdPair> marks_and_offsets();

 private:
  struct Entry {
    Id position;
    uint32_t text_size;
    Id event = kNone;
  };

  std::unique_lock<Mutex> lock() const { return std::unique_lock(compiled_->engine->mutex); }
  Position& load();
  void push(const Entry& entry);
  void find_recipe() { recipe_ = cache_->masker.recipe_of(entries_.back().position); }
  bool is_eos(Id token) const;
  bool waits_for(Id event);
  bool push_bytes(std::string_view bytes);
  bool push_event(Id event);
  ByteSet next_bytes(const Position& position);

  std::shared_ptr<CompiledGrammar> compiled_;
  std::shared_ptr<ParseCache> cache_;
  std::vector<Entry> entries_;
  std::string text_;
  Position scratch_;
  std::atomic<const MaskRecipe*> recipe_ = nullptr;  // That of the last position.
};

}  // namespace constrain
