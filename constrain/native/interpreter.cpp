#include "interpreter.hpp"

#include <csignal>

#include "engine.hpp"

namespace nb = nanobind;

namespace constrain {
namespace {

void set_error(const char* error_type, const char* message) {
  PyErr_SetString(nb::module_::import_("constrain.errors").attr(error_type).ptr(), message);
}

void set_error(const LimitExceeded& error) {
  if (!error.name) return set_error("LimitError", error.what());
  const nb::object limits = nb::module_::import_("constrain._limits").attr("limits");
  const nb::object raised = limits.attr("exceeded")(error.name, error.what());
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
}

void translate_errors(const std::exception_ptr& thrown, void*) try {
  try {
    std::rethrow_exception(thrown);
  } catch (const LimitExceeded& error) {
    set_error(error);
  } catch (const Interrupted&) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
  } catch (const std::invalid_argument& error) {
    set_error("UsageError", error.what());
  }
} catch (nb::python_error& error) {
  // Making an error runs Python, where a pending Ctrl-C can strike.
  error.restore();
}

}  // namespace

void cooperate_with_python() {
  nb::register_exception_translator(translate_errors);
  Mutex::wait_for = [](std::mutex& busy) {
    std::optional<WithoutGil> unlocked;
    if (PyGILState_Check()) unlocked.emplace();
    busy.lock();
  };
  // No handler runs while the engine is locked: a program's own gets its signal once the call is over.
  static const nb::handle signal = nb::module_::import_("_signal").release();
  static const auto main_thread =
      nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  interrupt_is_pending = [] {
    // Only the main thread gets signals. It asks seldom, since the GIL may have to be waited for.
    static std::chrono::steady_clock::time_point last_asked;
    if (PyThread_get_thread_ident() != main_thread) return false;
    const auto now = std::chrono::steady_clock::now();
    if (now - last_asked < std::chrono::milliseconds(50)) return false;
    last_asked = now;
    const nb::gil_scoped_acquire locked;
    return signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler")) &&
           PyOS_InterruptOccurred();
  };
}

}  // namespace constrain
