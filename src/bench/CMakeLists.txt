add_library(moeferry_measure STATIC
  floor_cpu.cpp measure_exchange.cpp measure_floor.cpp npy.cpp samples.cpp stopwatch.cpp workload.cpp)
if(MOEFERRY_CUDA)
  target_sources(moeferry_measure PRIVATE floor_cuda.cu)
endif()
target_link_libraries(moeferry_measure PUBLIC moeferry_verify)
# The floor's loops must be vectorised.
set_source_files_properties(floor_cpu.cpp PROPERTIES COMPILE_OPTIONS -O3)
moeferry_warnings(moeferry_measure)

add_library(moeferry_bench STATIC
  benchmark.cpp json.cpp plan.cpp ranks.cpp render_html.cpp render_text.cpp selftest.cpp
  job/job.cpp job/launcher.cpp job/rendezvous.cpp)
target_link_libraries(moeferry_bench PUBLIC moeferry_measure PRIVATE moeferry::fmt moeferry::json)
target_compile_definitions(moeferry_bench PRIVATE MOEFERRY_MPI_MODULE="../${CMAKE_INSTALL_LIBDIR}/moeferry/mpi.so")
# These need no speed, and build much faster without it.
target_compile_options(moeferry_bench PRIVATE -O0)
moeferry_warnings(moeferry_bench)

# A wheel must not depend on the MPI of the machine that built it.
if(NOT SKBUILD)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
endif()
if(MPI_CXX_FOUND)
  add_library(moeferry_mpi_module MODULE job/mpi_module.cpp)
  set_target_properties(moeferry_mpi_module PROPERTIES PREFIX "" OUTPUT_NAME mpi INSTALL_RPATH_USE_LINK_PATH ON
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_LIBDIR}/moeferry)
  target_include_directories(moeferry_mpi_module PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(moeferry_mpi_module PRIVATE MPI::MPI_CXX)
  moeferry_warnings(moeferry_mpi_module)
  add_dependencies(moeferry_bench moeferry_mpi_module)
  install(TARGETS moeferry_mpi_module DESTINATION ${CMAKE_INSTALL_LIBDIR}/moeferry)
endif()
