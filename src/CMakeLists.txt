find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS core/*.cpp system/*.cpp group/*.cpp memory/*.cpp net/*.cpp cpu/*.cpp
  lifecycle/*.cpp exchange/*.cpp balance/*.cpp)
if(MOEFERRY_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cpp cuda/*.cu memory/*.cu balance/*.cu)
  list(APPEND sources ${cuda_sources})
else()
  list(FILTER sources EXCLUDE REGEX "/(memory/cuda_[a-z_]*|net/nccl_(transport|communicator|backlog))\\.cpp$")
endif()

# Only these see NCCL's headers.
set(gin_sources net/gin_connection.cpp net/gin_transport.cpp net/gin_kernel.cu net/gin_launch.cpp
  net/gin_trips.cpp net/trip_combine_kernel.cu net/trip_control_kernel.cu net/trip_dispatch_kernel.cu)
list(TRANSFORM gin_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
list(REMOVE_ITEM sources ${gin_sources})
if(moeferry_with_gin)
  add_library(moeferry_gin OBJECT ${gin_sources})
  target_include_directories(moeferry_gin PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(moeferry_gin SYSTEM PRIVATE ${moeferry_nccl_headers})
  # The toolkit may hold another NCCL's headers, which nvcc would search first.
  list(TRANSFORM CUDAToolkit_INCLUDE_DIRS PREPEND -isystem= OUTPUT_VARIABLE toolkit_last)
  target_compile_options(moeferry_gin PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${toolkit_last};--fmad=false>")
  target_compile_definitions(moeferry_gin PRIVATE MOEFERRY_NCCL_VERSION_CODE=${moeferry_nccl_version_code})
  target_link_libraries(moeferry_gin PRIVATE CUDA::cudart_static)
  moeferry_warnings(moeferry_gin)
  list(FILTER sources EXCLUDE REGEX "/net/gin_absent\\.cpp$")
  list(APPEND sources $<TARGET_OBJECTS:moeferry_gin>)
  add_library(moeferry_gin_absent OBJECT EXCLUDE_FROM_ALL net/gin_absent.cpp)
  target_link_libraries(moeferry_gin_absent PRIVATE moeferry_static)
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
