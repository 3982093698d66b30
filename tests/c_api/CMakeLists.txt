find_package(Threads REQUIRED)

function(moeferry_c_test name source library)
  add_executable(${name}_test ${source} ranks.c)
  set_target_properties(${name}_test PROPERTIES C_STANDARD 99 C_STANDARD_REQUIRED ON C_EXTENSIONS OFF)
  target_compile_definitions(${name}_test PRIVATE _POSIX_C_SOURCE=200809L
    EXPECTED_VERSION="${PROJECT_VERSION}" EXPECTED_CUDA=$<BOOL:${MOEFERRY_CUDA}>)
  target_compile_options(${name}_test PRIVATE -Wpedantic -O0)
  target_link_libraries(${name}_test PRIVATE ${library} Threads::Threads)
  moeferry_warnings(${name}_test)
  add_test(NAME ${name} COMMAND ${name}_test)
  set_tests_properties(${name} PROPERTIES TIMEOUT 120)
endfunction()

moeferry_c_test(c_api calls_test.c moeferry::c)
moeferry_c_test(c_api_nodes nodes_test.c moeferry::c)

set(header ${PROJECT_SOURCE_DIR}/include/moeferry/moeferry.h)
add_test(NAME c_api_exports COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:moeferry>
  -DHEADER=${header} -P ${CMAKE_CURRENT_SOURCE_DIR}/exports.cmake)
# MOEFERRY_INIT need not zero padding, so a field that was added there would read rubbish from older programs.
add_test(NAME c_api_padding COMMAND ${CMAKE_C_COMPILER} -fsyntax-only -Werror=padded -x c ${header})

# A later release, in which each struct has grown. Programs must work with it, and its programs with this one.
# ASan sees any byte that is touched beyond the smaller struct, so the other builds would add nothing.
if(MOEFERRY_SANITIZE MATCHES address)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
  file(READ ${header} text)
  string(REGEX REPLACE "(  size_t size;[^}]*)}" "\\1  char added[64];\n}" text "${text}")
  set(grown ${CMAKE_CURRENT_BINARY_DIR}/grown)
  file(GENERATE OUTPUT ${grown}/moeferry/moeferry.h CONTENT "${text}")

  get_target_property(sources moeferry SOURCES)
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/c_api/)
  add_library(moeferry_grown SHARED ${sources})
  target_include_directories(moeferry_grown PRIVATE ${grown} INTERFACE ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(moeferry_grown PRIVATE -O0)
  target_link_libraries(moeferry_grown PRIVATE moeferry_static)

  foreach(program calls nodes)
    moeferry_c_test(c_api_${program}_on_later_library ${program}_test.c moeferry_grown)
    moeferry_c_test(c_api_${program}_from_later_header ${program}_test.c moeferry::c)
    target_include_directories(c_api_${program}_from_later_header_test PRIVATE ${grown})
  endforeach()
endif()
