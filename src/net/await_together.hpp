#pragma once

#include <functional>

#include "group/mesh.hpp"
#include "system/detached_task.hpp"

namespace moeferry {

/// Collective. Waits until the task of every rank has ended, and calls `while_running` between its looks at
/// this rank's. If a task or that function throws, so does every rank, and the tasks may still be running.
/// Such an error leaves the mesh usable, unlike a peer's death, its silence or an interruption.
void await_together(Mesh& mesh, DetachedTask& task, const std::function<void()>& while_running);

}  // namespace moeferry
