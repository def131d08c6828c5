// How the engine gets along with Python: its errors, the GIL and Ctrl-C.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <thread>

namespace constrain {

void cooperate_with_python();

// At exit, Python ends a daemon thread that wants the GIL back by unwinding it, which would abort the
// process. Here the thread sleeps instead, as it does from Python 3.14 on.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace constrain
