// A shortest way from a position to a valid end, for closing a text within a token budget.
#pragma once

#include "parser.hpp"

namespace constrain {

// Bytes, and special tokens with kSpecialToken set. The result depends on the grammar and the text alone.
std::vector<Id> find_completion(Parser& parser, Id position);

}  // namespace constrain
