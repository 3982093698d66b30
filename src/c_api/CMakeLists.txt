set(exports ${CMAKE_CURRENT_SOURCE_DIR}/moeferry.map)

add_library(moeferry SHARED boundary.cpp calls.cpp lifecycle.cpp)
target_link_libraries(moeferry PRIVATE moeferry_static)
target_include_directories(moeferry INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# nodelete: a thread that frees device memory may still be running when the library is closed.
target_link_options(moeferry PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(moeferry PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 LINK_DEPENDS ${exports})
moeferry_warnings(moeferry)
