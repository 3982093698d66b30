#include "moeferry/types.hpp"

#include <array>

#include "moeferry/error.hpp"

namespace moeferry {
namespace {

struct Traits {
  int size;
  const char* name;
};

Traits traits_of(DType dtype) {
  constexpr std::array<Traits, 11> kTraits{{{2, "bfloat16"},
                                            {2, "float16"},
                                            {4, "float32"},
                                            {1, "float8_e4m3fn"},
                                            {1, "float8_e5m2"},
                                            {1, "float8_e8m0fnu"},
                                            {1, "float4_e2m1fn_x2"},
                                            {1, "uint8"},
                                            {1, "int8"},
                                            {4, "int32"},
                                            {8, "int64"}}};
  const auto index = static_cast<std::size_t>(dtype);
  return index < kTraits.size() ? kTraits[index] : Traits{0, "an unknown dtype"};
}

}  // namespace

int size_of(DType dtype) noexcept { return traits_of(dtype).size; }

const char* name_of(DType dtype) noexcept { return traits_of(dtype).name; }

void Error::raise() const {
  switch (status_) {
    case Status::kInvalidArgument:
      throw InvalidArgument(what(), ranks_);
    case Status::kMismatch:
      throw Mismatch(what(), ranks_);
    case Status::kPeerTimeout:
      throw PeerTimeout(what(), ranks_);
    case Status::kPeerLost:
      throw PeerLost(what(), ranks_);
    case Status::kAborted:
      throw Aborted(what(), ranks_);
    default:
      throw SystemError(what(), ranks_);
  }
}

}  // namespace moeferry
