#include "engine.hpp"

namespace constrain {

Engine::Engine(std::shared_ptr<const Vocabulary> tokens, const Limits& limits, size_t split_budget)
    : vocabulary(std::move(tokens)),
      arena(vocabulary->alphabet, limits),
      split_budget_(split_budget),
      whole_slices_(arena, *vocabulary) {}

Splits& Engine::splits() {
  if (!splits_ || splits_->bytes() > split_budget_) {
    const Trimmer trimmer{split_bytes()};
    splits_ = std::make_unique<Splits>(arena, *vocabulary, whole_slices_, counts);
  }
  return *splits_;
}

}  // namespace constrain
