// What the parts of the Python module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>
#include <string>

#include "kernels.hpp"

namespace nb = nanobind;

namespace constrain::kernels {

inline void require(bool condition, const char* name, const char* rule) {
  if (!condition) throw std::invalid_argument(std::string(name) + " must " + rule);
}

// For one thread, until the caller says otherwise.
Executor executor_for(const char* instructions, uintptr_t parallel_for);

void bind_processor(nb::module_& module);
void bind_graph(nb::module_& module);

}  // namespace constrain::kernels
