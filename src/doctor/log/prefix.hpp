#pragma once

#include <cstring>
#include <string_view>

namespace moeferry::doctor {

// Every message is tried against many prefixes. GCC compiles string_view::starts_with into a call even for
// a literal, and these into a few comparisons.

template <size_t Size>
[[gnu::always_inline]] inline bool begins(std::string_view text, const char (&prefix)[Size]) {
  return text.size() >= Size - 1 && std::memcmp(text.data(), prefix, Size - 1) == 0;
}

template <size_t Size>
[[gnu::always_inline]] inline bool skip(std::string_view& text, const char (&prefix)[Size]) {
  if (!begins(text, prefix)) return false;
  text.remove_prefix(Size - 1);
  return true;
}

}  // namespace moeferry::doctor
