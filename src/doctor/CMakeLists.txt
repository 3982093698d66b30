add_library(moeferry_doctor STATIC
  base/format.cpp base/text.cpp
  report/render_json.cpp)
target_include_directories(moeferry_doctor PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(moeferry_doctor PUBLIC moeferry::fmt PRIVATE moeferry::json moeferry::sha256 moeferry::zlib)
moeferry_warnings(moeferry_doctor)

add_library(moeferry_doctor_commands STATIC ../cli/command.cpp)
target_compile_definitions(moeferry_doctor_commands PRIVATE MOEFERRY_PROJECT_VERSION="${PROJECT_VERSION}")
target_link_libraries(moeferry_doctor_commands PUBLIC moeferry_doctor moeferry::cli11)
moeferry_warnings(moeferry_doctor_commands)
