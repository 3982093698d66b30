#include "net/nccl_library.hpp"

#include <dlfcn.h>

#include "core/text.hpp"
#include "moeferry/error.hpp"

namespace moeferry {
namespace {

/// Never loads: a second copy of the library would not know the first one's communicators.
void* find_loaded(const char* name) { return dlopen(name, RTLD_LAZY | RTLD_NOLOAD); }

void* find_library(const std::string& path) {
  if (!path.empty()) {
    if (void* library = find_loaded(path.c_str())) return library;
    throw InvalidArgument(text("library is '", path, "', which this process has not loaded"));
  }
  for (const char* name : {"libnccl.so.2", "librccl.so.1"}) {
    if (void* library = find_loaded(name)) return library;
  }
  // It may be linked statically into something else.
  if (dlsym(RTLD_DEFAULT, "ncclGroupStart") != nullptr) return RTLD_DEFAULT;
  throw InvalidArgument(
      "this process has loaded neither libnccl.so.2 nor librccl.so.1; name the library that made the "
      "communicators");
}

}  // namespace

NcclLibrary::NcclLibrary(const std::string& path) {
  void* library = find_library(path);
  const auto bind = [&]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function != nullptr) return;
    throw InvalidArgument(text(path.empty() ? "the loaded library" : path, " has no ", name,
                               "; NCCL or RCCL 2.14 or later is needed"));
  };
  bind(group_start, "ncclGroupStart");
  bind(group_end, "ncclGroupEnd");
  bind(finalize, "ncclCommFinalize");
  bind(destroy, "ncclCommDestroy");
  bind(abort, "ncclCommAbort");
  bind(async_error, "ncclCommGetAsyncError");
  bind(error_string, "ncclGetErrorString");
}

void NcclLibrary::check(int result, const char* call) const {
  if (result == kSuccess || result == kInProgress) return;
  throw SystemError(text(call, " failed: ", error_string(result)));
}

}  // namespace moeferry
