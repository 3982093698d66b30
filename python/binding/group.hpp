#pragma once

#include <nanobind/nanobind.h>

namespace moeferry::python {

/// Adds Group, whose all-gather and network are Python functions, and Topology.
void bind_group(nanobind::module_& module);

}  // namespace moeferry::python
