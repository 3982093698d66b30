find_package(Threads REQUIRED)

add_executable(c_api_test c_api_test.c)
set_target_properties(c_api_test PROPERTIES C_STANDARD 99 C_STANDARD_REQUIRED ON C_EXTENSIONS OFF)
target_compile_definitions(c_api_test PRIVATE _POSIX_C_SOURCE=200809L EXPECTED_VERSION="${PROJECT_VERSION}")
target_compile_options(c_api_test PRIVATE -Wpedantic)
target_link_libraries(c_api_test PRIVATE moeferry Threads::Threads)
moeferry_warnings(c_api_test)

add_test(NAME c_api COMMAND c_api_test)
add_test(NAME c_api_exports COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:moeferry>
  -DHEADER=${PROJECT_SOURCE_DIR}/include/moeferry/moeferry.h -P ${CMAKE_CURRENT_SOURCE_DIR}/exports.cmake)
set_tests_properties(c_api PROPERTIES TIMEOUT 120)
