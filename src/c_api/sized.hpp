#pragma once

// Structs that begin with their size. The caller's may be from an earlier or a later release than ours.

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "c_api/boundary.hpp"

namespace moeferry::c_api {

/// A struct's size in the release that brought it. These stay as they are when fields are added.
constexpr std::size_t first_size(const moeferry_options*) { return 128; }
constexpr std::size_t first_size(const moeferry_dispatch_args*) { return 320; }
constexpr std::size_t first_size(const moeferry_shape*) { return 112; }
constexpr std::size_t first_size(const moeferry_outputs*) { return 312; }
constexpr std::size_t first_size(const moeferry_combine_args*) { return 336; }
constexpr std::size_t first_size(const moeferry_info*) { return 64; }
constexpr std::size_t first_size(const moeferry_path*) { return 32; }
constexpr std::size_t first_size(const moeferry_stats*) { return 56; }
constexpr std::size_t first_size(const moeferry_network*) { return 40; }

/// No caller's struct is this large, so the size was never set.
inline constexpr std::size_t kImplausibleStructBytes = 4096;

template <class Struct>
std::size_t checked_size(const Struct* given, const char* name) {
  const std::size_t size = required(given, name).size;
  if (size >= first_size(given) && size < kImplausibleStructBytes) return size;
  throw InvalidArgument(
      text(name, "->size is ", size, ", but should be ", sizeof(Struct), "; use MOEFERRY_INIT"));
}

[[noreturn]] inline void refuse_unknown_field(const char* name) {
  throw InvalidArgument(text(name, " sets a field that moeferry ", version(), " does not know"));
}

/// Fields that the caller does not know are zero.
template <class Struct>
Struct read_struct(const Struct* given, const char* name) {
  const std::size_t size = checked_size(given, name);
  const std::size_t shared = std::min(size, sizeof(Struct));
  Struct copy{};
  std::memcpy(&copy, given, shared);
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  if (std::any_of(bytes + shared, bytes + size, [](unsigned char byte) { return byte != 0; }))
    refuse_unknown_field(name);
  if constexpr (requires { copy.reserved; }) {
    if (copy.reserved != 0) refuse_unknown_field(name);
  }
  return copy;
}

/// Fields that this release does not know become zero.
template <class Struct>
void write_struct(Struct* to, Struct value, const char* name) {
  value.size = checked_size(to, name);
  std::memset(to, 0, value.size);
  std::memcpy(to, &value, std::min(value.size, sizeof(Struct)));
}

}  // namespace moeferry::c_api
