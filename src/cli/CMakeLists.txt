add_library(moeferry_exchange_commands STATIC bench.cpp exchange_options.cpp exchange_program.cpp selftest.cpp)
target_link_libraries(moeferry_exchange_commands PUBLIC moeferry_bench moeferry_doctor_commands)
# Parsing options needs no speed, and CLI11 builds several times faster without it.
target_compile_options(moeferry_exchange_commands PUBLIC -O0)
moeferry_warnings(moeferry_exchange_commands)

add_executable(moeferry_cli main.cpp)
set_target_properties(moeferry_cli PROPERTIES OUTPUT_NAME moeferry)
target_link_libraries(moeferry_cli PRIVATE moeferry_exchange_commands)
moeferry_warnings(moeferry_cli)
