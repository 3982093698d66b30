#include "net/await_together.hpp"

#include <algorithm>

namespace moeferry {

void await_together(Mesh& mesh, DetachedTask& task, const std::function<void()>& while_running) {
  bool ended = false;
  do {
    ended = task.wait(Deadline(WaitLimits::kSlice));
    if (mesh.limits().is_interrupted()) mesh.announce(interruption_of(mesh.rank())).raise();
    mesh.together([&] {
      if (!ended) return while_running();
      if (const std::optional<Error> error = task.take_error()) error->raise();
    });
  } while (std::ranges::count(mesh.all_gather<char>(ended ? 1 : 0), 0) != 0);
}

}  // namespace moeferry
