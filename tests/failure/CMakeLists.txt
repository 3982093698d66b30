add_library(failure_support STATIC job.cpp traffic.cpp)
target_link_libraries(failure_support PUBLIC moeferry_verify GTest::gtest GTest::gtest_main)

add_executable(failure_test
  arguments_test.cpp calls_test.cpp chaos_test.cpp cleanup_test.cpp close_in_call_test.cpp close_test.cpp
  construction_test.cpp fabric_test.cpp faults_test.cpp fork_test.cpp graphs_test.cpp masks_nodes_test.cpp
  masks_test.cpp namespaces_test.cpp
  network_maker_test.cpp nodes_test.cpp real_nccl_test.cpp recovery_test.cpp watchdog_test.cpp shrink_test.cpp
  signals_test.cpp sleep_test.cpp tcp_test.cpp topology_test.cpp vote_test.cpp)
target_include_directories(failure_test PRIVATE ..)
target_link_libraries(failure_test PRIVATE failure_support test_networks)

# It has NCCL's name, so it needs a program of its own.
add_library(stand_in_nccl SHARED stand_in_nccl.cpp)
set_target_properties(stand_in_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
add_executable(nccl_test nccl_test.cpp)
target_link_libraries(nccl_test PRIVATE failure_support stand_in_nccl)
target_compile_definitions(nccl_test PRIVATE STAND_IN_NCCL_PATH="$<TARGET_FILE:stand_in_nccl>")

foreach(target failure_support failure_test stand_in_nccl nccl_test)
  moeferry_warnings(${target})
  # These tests mostly wait, so optimising them would only slow the build.
  target_compile_options(${target} PRIVATE -O0)
endforeach()

# In two halves, which can wait side by side.
set(across_nodes "*Nodes*:Namespaces.*:Watcher.*:Tcp.*:Addresses.*")
# These measure or fill the memory of the whole GPU.
set(alone "Sleep.FreesTheMemory/Gpu:Sleep.AWakeWithoutMemory*/Gpu")
add_test(NAME failure_alone COMMAND failure_test --gtest_filter=${alone})
set_tests_properties(failure_alone PROPERTIES RUN_SERIAL ON)
add_test(NAME failure COMMAND failure_test --gtest_filter=-${across_nodes}:${alone} --gtest_brief=1)
add_test(NAME failure_nodes COMMAND failure_test --gtest_filter=${across_nodes})
add_test(NAME nccl COMMAND nccl_test)
set_tests_properties(failure failure_alone failure_nodes nccl PROPERTIES TIMEOUT 600)
