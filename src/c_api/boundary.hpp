#pragma once

// What every C function does with its arguments and errors.

#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>

#include "core/text.hpp"
#include "moeferry/exchange.hpp"
#include "moeferry/moeferry.h"

struct moeferry_error {
  moeferry::Error error;
};

struct moeferry_group {
  moeferry::Group group;
};

struct moeferry_exchange {
  moeferry::Exchange exchange;
};

struct moeferry_dispatched {
  moeferry::Dispatched dispatched;
};

namespace moeferry::c_api {

/// Runs `body`, and turns what it throws into a status and an error.
moeferry_status guarded(moeferry_error** error, const std::function<void()>& body) noexcept;

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) throw InvalidArgument(text(name, " is null"));
  return *pointer;
}

inline Exchange& unwrap(moeferry_exchange* exchange) { return required(exchange, "exchange").exchange; }

/// Checks a pointer through which a new object is returned, and leaves null there in case of failure.
template <class T>
T*& result_slot(T** slot, const char* name) {
  return required(slot, name) = nullptr;
}

/// No caller's struct is this large, so the size was never set.
inline constexpr std::size_t kImplausibleStructBytes = 4096;

/// When a struct first grows, the lower limit here must stay at its first size.
template <class Struct>
std::size_t checked_size(const Struct* given, const char* name) {
  const std::size_t size = required(given, name).size;
  if (size >= sizeof(Struct) && size < kImplausibleStructBytes) return size;
  throw InvalidArgument(
      text(name, "->size is ", size, ", but should be ", sizeof(Struct), "; use MOEFERRY_INIT"));
}

template <class Struct>
const Struct& read_struct(const Struct* given, const char* name) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  const std::size_t size = checked_size(given, name);
  if (std::any_of(bytes + sizeof(Struct), bytes + size, [](unsigned char byte) { return byte != 0; })) {
    throw InvalidArgument(text(name, " sets a field that moeferry ", version(), " does not know"));
  }
  return *given;
}

/// Fields that this release does not know become zero.
template <class Struct>
void write_struct(Struct* to, Struct value, const char* name) {
  value.size = checked_size(to, name);
  std::memset(to, 0, value.size);
  *to = value;
}

inline Device from_c(moeferry_device device) { return {static_cast<DeviceKind>(device.kind), device.index}; }
Matrix from_c(const moeferry_matrix& matrix);
moeferry_matrix to_c(const Matrix& matrix);

}  // namespace moeferry::c_api
