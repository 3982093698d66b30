add_executable(moeferry_cli bench.cpp main.cpp selftest.cpp)
set_target_properties(moeferry_cli PROPERTIES OUTPUT_NAME moeferry)
target_link_libraries(moeferry_cli PRIVATE moeferry_bench moeferry_doctor_commands)
# Parsing options needs no speed, and CLI11 builds several times faster without it.
target_compile_options(moeferry_cli PRIVATE -O0)
moeferry_warnings(moeferry_cli)
