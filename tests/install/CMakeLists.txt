# The tests build these as separate projects. The target is here for clang-tidy and editors.
add_library(installed_programs OBJECT EXCLUDE_FROM_ALL
  ${PROJECT_SOURCE_DIR}/examples/c/round_trip.c ${PROJECT_SOURCE_DIR}/examples/cpp/round_trip.cpp)
target_link_libraries(installed_programs PRIVATE moeferry::cxx)
moeferry_warnings(installed_programs)
