#include "c_api/boundary.hpp"

#include <new>

#include "system/os.hpp"

namespace moeferry::c_api {
moeferry_status guarded(moeferry_error** error, const std::function<void()>& body) noexcept {
  const std::optional<Error> thrown = error_of(body);
  if (error != nullptr) *error = thrown ? new (std::nothrow) moeferry_error{*thrown} : nullptr;
  return thrown ? static_cast<moeferry_status>(thrown->status()) : MOEFERRY_OK;
}

void check_callback(int result, const char* name) {
  if (result != 0) throw SystemError(text("the ", name, " callback returned ", result));
}

}  // namespace moeferry::c_api

const char* moeferry_error_message(const moeferry_error* error) {
  return error != nullptr ? error->error.what() : "";
}

int32_t moeferry_error_ranks(const moeferry_error* error, const int32_t** ranks) {
  if (ranks != nullptr) *ranks = error != nullptr ? error->error.ranks().data() : nullptr;
  return error != nullptr ? static_cast<int32_t>(error->error.ranks().size()) : 0;
}

void moeferry_error_free(moeferry_error* error) { delete error; }
