find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS core/*.cpp group/*.cpp memory/*.cpp net/*.cpp cpu/*.cpp exchange/*.cpp)
if(MOEFERRY_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cpp cuda/*.cu)
  list(APPEND sources ${cuda_sources})
else()
  list(FILTER sources EXCLUDE REGEX "/(memory/cuda_[a-z_]*|net/nccl_(hop|communicator|backlog))\\.cpp$")
endif()

add_library(moeferry_static STATIC ${sources})
target_include_directories(moeferry_static PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(moeferry_static
  PUBLIC MOEFERRY_WITH_CUDA=$<BOOL:${MOEFERRY_CUDA}>
  PRIVATE MOEFERRY_VERSION="${PROJECT_VERSION}")
target_link_libraries(moeferry_static PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
moeferry_warnings(moeferry_static)

# A fused multiply-add would round differently from one processor to the next.
target_compile_options(moeferry_static PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
if(NOT MOEFERRY_SANITIZE)
  set_source_files_properties(cpu/row_kernels.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
endif()

if(MOEFERRY_CUDA)
  target_link_libraries(moeferry_static PUBLIC CUDA::cudart_static)
  target_compile_options(moeferry_static PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>)
endif()
