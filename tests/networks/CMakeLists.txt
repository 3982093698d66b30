find_path(GLOO_INCLUDE_DIR gloo/transport/tcp/device.h REQUIRED)
find_library(GLOO_LIBRARY gloo REQUIRED)

add_library(test_networks STATIC gloo_network.cpp put_network.cpp thread_network.cpp)
target_include_directories(test_networks PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(test_networks SYSTEM PRIVATE ${GLOO_INCLUDE_DIR})
target_link_libraries(test_networks PUBLIC moeferry_verify PRIVATE ${GLOO_LIBRARY})
moeferry_warnings(test_networks)
