add_library(moeferry_bench STATIC
  benchmark.cpp floor_cpu.cpp json.cpp machine.cpp measure_exchange.cpp measure_floor.cpp npy.cpp render_html.cpp
  render_text.cpp samples.cpp selftest.cpp stopwatch.cpp workload.cpp)
if(MOEFERRY_CUDA)
  target_sources(moeferry_bench PRIVATE floor_cuda.cu)
endif()
target_link_libraries(moeferry_bench PUBLIC moeferry_verify PRIVATE moeferry::fmt moeferry::json)
# The floor's loops must be vectorised; reports need no speed, and build much faster without it.
set_source_files_properties(floor_cpu.cpp PROPERTIES COMPILE_OPTIONS -O3)
set_source_files_properties(json.cpp render_html.cpp render_text.cpp PROPERTIES COMPILE_OPTIONS -O0)
moeferry_warnings(moeferry_bench)
