# Looks for the headers of NCCL's device API, and sets moeferry_with_gin. NCCL itself is never linked.

set(moeferry_oldest_gin 2.30.4)
set(MOEFERRY_NCCL_INCLUDE_DIR "" CACHE PATH
  "The folder of nccl_device.h, from NCCL ${moeferry_oldest_gin} or later. Empty: search, and do without")
set(moeferry_with_gin OFF)

if(MOEFERRY_NCCL_INCLUDE_DIR)
  set(moeferry_nccl_headers ${MOEFERRY_NCCL_INCLUDE_DIR})
else()
  find_path(moeferry_nccl_headers nccl_device.h NO_CACHE
    HINTS ENV NCCL_HOME ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
endif()

if(NOT EXISTS ${moeferry_nccl_headers}/nccl_device.h OR NOT EXISTS ${moeferry_nccl_headers}/nccl.h)
  set(moeferry_gin_lacks "nccl_device.h and nccl.h were not found")
else()
  file(STRINGS ${moeferry_nccl_headers}/nccl.h moeferry_nccl_version REGEX "^#define NCCL_(MAJOR|MINOR|PATCH) ")
  list(TRANSFORM moeferry_nccl_version REPLACE "[^0-9]" "")
  list(JOIN moeferry_nccl_version "." moeferry_nccl_version)
  if(moeferry_nccl_version VERSION_LESS moeferry_oldest_gin)
    set(moeferry_gin_lacks "the headers are NCCL ${moeferry_nccl_version}'s, older than ${moeferry_oldest_gin}")
  else()
    set(moeferry_with_gin ON)
    string(REGEX REPLACE "(.+)\\.(.+)\\.(.+)" "\\1 * 10000 + \\2 * 100 + \\3" sum ${moeferry_nccl_version})
    math(EXPR moeferry_nccl_version_code "${sum}")
  endif()
endif()

if(moeferry_with_gin)
  message(STATUS "Transport gin: built for NCCL ${moeferry_nccl_version}, from ${moeferry_nccl_headers}")
elseif(MOEFERRY_NCCL_INCLUDE_DIR)
  message(FATAL_ERROR "MOEFERRY_NCCL_INCLUDE_DIR is ${MOEFERRY_NCCL_INCLUDE_DIR}, but there ${moeferry_gin_lacks}")
else()
  message(STATUS "Transport gin: not built, because ${moeferry_gin_lacks}")
endif()
