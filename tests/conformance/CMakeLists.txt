add_executable(moeferry_conformance
  bad_input_test.cpp main.cpp modes_test.cpp reference_test.cpp sequences_test.cpp shapes_test.cpp sizes_test.cpp)
target_link_libraries(moeferry_conformance PRIVATE moeferry_verify GTest::gtest)
# The time goes into the library and the reference, so optimising the cases would only slow the build.
target_compile_options(moeferry_conformance PRIVATE -O0)
moeferry_warnings(moeferry_conformance)

if(MOEFERRY_SANITIZE)
  # Processes run the same code as threads, and shadow memory would not fit beside gigabytes of rows.
  add_test(NAME conformance COMMAND moeferry_conformance
    --gtest_filter=CpuThreads.*:CpuProcesses.EveryModeTwoRanks:CpuProcesses.MemcheckTwoRanks-*.Huge*)
else()
  add_test(NAME conformance COMMAND moeferry_conformance)
endif()
