#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <utility>

#include "moeferry/error.hpp"

namespace moeferry::python {

namespace nb = nanobind;

/// Carries what a signal handler raised, such as KeyboardInterrupt, past the library's abort to the caller.
class Interruption {
 public:
  /// Needs the GIL.
  Interruption();

  /// Runs `work` without the GIL. If it fails after an interruption, that takes the error's place.
  template <typename Work>
  auto during(Work&& work) {
    try {
      const Scope scope(this);
      const nb::gil_scoped_release released;
      return std::forward<Work>(work)();
    } catch (const Error&) {
      if (raised_) std::rethrow_exception(std::exchange(raised_, nullptr));
      throw;
    }
  }

  /// For Options::interrupted.
  bool poll();

  /// For callbacks, in which Python runs the handlers by itself: makes the next poll() on this thread true.
  /// False unless this is the main thread, and in a call.
  static bool defer(std::exception_ptr raised);

 private:
  class Scope {
   public:
    explicit Scope(Interruption* entered) noexcept;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Interruption* outer_;
  };

  unsigned long main_thread_;
  std::exception_ptr raised_;  ///< Guarded by the GIL.
};

}  // namespace moeferry::python
