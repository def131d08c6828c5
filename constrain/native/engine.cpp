#include "engine.hpp"

namespace constrain {

Engine::Engine(std::shared_ptr<const Vocabulary> tokens, const Limits& limits, size_t split_budget)
    : vocabulary(std::move(tokens)),
      arena(vocabulary->alphabet, limits),
      split_budget_(split_budget),
      splits_(std::make_shared<Splits>(arena, *vocabulary, counts)) {}

const std::shared_ptr<Splits>& Engine::splits() {
  if (splits_->bytes() > split_budget_) {
    const Trimmer trimmer{split_bytes()};
    splits_ = std::make_shared<Splits>(arena, *vocabulary, counts);
  }
  return splits_;
}

}  // namespace constrain
