add_executable(gin_test choice_test.cpp links_test.cpp transport_test.cpp)
target_link_libraries(gin_test PRIVATE moeferry_launch GTest::gtest)
target_compile_options(gin_test PRIVATE -O0)
moeferry_warnings(gin_test)
# The others need a GPU, NCCL and the plugin: see `run`.
add_test(NAME gin COMMAND gin_test --gtest_filter=-GinGpu.*)

if(moeferry_with_gin)
  add_library(gin_loopback MODULE copy_engine.cpp plugin.cpp wire.cpp
    ${PROJECT_SOURCE_DIR}/src/system/close_on_fork.cpp)
  target_include_directories(gin_loopback PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(gin_loopback PRIVATE CUDA::cuda_driver Threads::Threads)
  # NCCL unloads its plugins with its last communicator, and the count of bytes must last.
  target_link_options(gin_loopback PRIVATE LINKER:-z,nodelete)
  set_target_properties(gin_loopback PROPERTIES
    CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} SKIP_BUILD_RPATH ON)
  target_compile_options(gin_loopback PRIVATE -O0)
  moeferry_warnings(gin_loopback)
endif()
