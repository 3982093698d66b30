add_library(conformance_cases OBJECT
  bad_input_test.cpp bytes_test.cpp handles_test.cpp model_test.cpp modes_test.cpp network_test.cpp
  nodes_test.cpp padded_test.cpp pipeline_test.cpp pool_test.cpp reference_test.cpp sequences_test.cpp
  shapes_test.cpp sizes_test.cpp suites.cpp trips_test.cpp weighing_test.cpp)
target_compile_definitions(conformance_cases PRIVATE MOEFERRY_NODES_PAGE="${PROJECT_SOURCE_DIR}/docs/nodes.md")
target_link_libraries(conformance_cases PUBLIC moeferry_launch test_networks GTest::gtest)
# The time goes into the library and the reference, so optimising the cases would only slow the build.
target_compile_options(conformance_cases PUBLIC -O0)
moeferry_warnings(conformance_cases)

add_executable(moeferry_conformance main.cpp)
target_link_libraries(moeferry_conformance PRIVATE conformance_cases)
moeferry_warnings(moeferry_conformance)

if(MOEFERRY_SANITIZE)
  # Processes run the same code as threads, and shadow memory would not fit beside gigabytes of rows.
  set(wanted CpuThreads.* ThreadNodes.* PutNodes.*OverGin* CpuProcesses.EveryModeTwoRanks CpuProcesses.MemcheckTwoRanks)
  set(unwanted *.Huge*)
  if(MOEFERRY_SANITIZE STREQUAL thread)
    # These vary sizes and arithmetic, not who waits for whom. The other sanitizers run them.
    list(APPEND unwanted *.Any* *.Bytes*Model* *Code *.EveryTokenTo* *.Fp* *.LargeAlignment* *.ManyTokens*
      *.MoreRanksThan* *.MostExperts* *.OneToken* *.PreQuantized* *.Quantizing* *.RowsLarger* *.StandardShape*
      *.Strided* *.SummingOrder* *.UnevenExperts* ThreadNodes.*Eight* ThreadNodes.NodesOfOneRank_3and1)
    # Mailed rows leave before the verdict, so a dispatch and a combine that meet write over each other. The call
    # fails, and nobody reads those bytes.
    list(APPEND unwanted CpuThreads.RanksThatDisagree)
    # This case watches a row arrive, which is a race by design.
    list(APPEND unwanted CpuThreads.APaddedDispatchPushesBeforeItsPeerHasCalled)
  endif()
  list(JOIN wanted : wanted)
  list(JOIN unwanted : unwanted)
  add_test(NAME conformance COMMAND moeferry_conformance --gtest_filter=${wanted}-${unwanted})
  return()
endif()
# GlooNodes has the cases of ThreadNodes, which is left to the sanitizers.
add_test(NAME conformance COMMAND moeferry_conformance --gtest_filter=-ThreadNodes.*)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
add_executable(moeferry_conformance_mpi mpi_main.cpp)
target_link_libraries(moeferry_conformance_mpi PRIVATE conformance_cases MPI::MPI_CXX)
moeferry_warnings(moeferry_conformance_mpi)
add_test(NAME conformance_mpi COMMAND ${MPIEXEC_EXECUTABLE} -n 4 $<TARGET_FILE:moeferry_conformance_mpi>)

add_executable(mpi_test mpi_test.cpp)
target_link_libraries(mpi_test PRIVATE moeferry_launch GTest::gtest MPI::MPI_CXX)
target_compile_options(mpi_test PRIVATE -O0)
moeferry_warnings(mpi_test)
add_test(NAME mpi COMMAND ${MPIEXEC_EXECUTABLE} -n 2 $<TARGET_FILE:mpi_test>)

# Open MPI: TCP on the loopback interface, with more ranks than cores, and as any user.
set(open_mpi_environment
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
  OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_plm=isolated OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp
  OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_mpi_yield_when_idle=0)
set_tests_properties(conformance_mpi mpi PROPERTIES TIMEOUT 300 ENVIRONMENT "${open_mpi_environment}")
