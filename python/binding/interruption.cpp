#include "interruption.hpp"

namespace moeferry::python {
namespace {

/// Of the call that this thread is in.
thread_local Interruption* current = nullptr;

}  // namespace

Interruption::Scope::Scope(Interruption* entered) noexcept : outer_(std::exchange(current, entered)) {}

Interruption::Scope::~Scope() { current = outer_; }

Interruption::Interruption()
    : main_thread_(
          nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"))) {}

bool Interruption::poll() {
  // Python runs signal handlers only there, so other threads need not fight for the GIL.
  if (PyThread_get_thread_ident() != main_thread_) return false;
  const nb::gil_scoped_acquire gil;
  if (!raised_ && PyErr_CheckSignals() != 0) raised_ = std::make_exception_ptr(nb::python_error());
  return raised_ != nullptr;
}

bool Interruption::defer(std::exception_ptr raised) {
  if (current == nullptr || PyThread_get_thread_ident() != current->main_thread_) return false;
  current->raised_ = std::move(raised);
  return true;
}

}  // namespace moeferry::python
