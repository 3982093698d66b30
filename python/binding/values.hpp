#pragma once

// Python scalars, converted here so that a bad one is an InvalidArgument that names it.

#include <nanobind/nanobind.h>

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string>

#include "core/text.hpp"
#include "moeferry/calls.hpp"
#include "moeferry/error.hpp"
#include "moeferry/topology.hpp"

namespace moeferry::python {

namespace nb = nanobind;

inline std::string str_of(nb::handle value) { return nb::str(value).c_str(); }

[[noreturn]] void refuse_value(const char* name, nb::handle value, const std::string& wanted);

template <typename Integer>
Integer to_integer(const char* name, nb::handle value) {
  Integer result = 0;
  if (!nb::try_cast(value, result)) {
    refuse_value(name, value, "an integer up to " + std::to_string(std::numeric_limits<Integer>::max()));
  }
  return result;
}

bool to_bool(const char* name, nb::handle value);
/// The position of the string `value` in `choices`.
int to_choice(const char* name, nb::handle value, std::initializer_list<const char*> choices);
Layout to_layout(nb::handle value, Layout fallback);
Transport to_transport(const char* name, nb::handle value);

/// A RoutingShape crosses as a tuple of its fields, in order.
RoutingShape to_shape(nb::handle fields);
nb::tuple from_shape(const RoutingShape& shape);

}  // namespace moeferry::python
