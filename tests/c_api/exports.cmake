# Checks that LIBRARY exports exactly the functions that HEADER declares, each with a version.

execute_process(COMMAND ${NM} --dynamic --defined-only --with-symbol-versions --format=just-symbols ${LIBRARY}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]+" exported "${symbols}")
list(FILTER exported EXCLUDE REGEX "^MOEFERRY_[0-9.]+(@|$)")
list(TRANSFORM exported REPLACE "@@MOEFERRY_[0-9.]+$" " (versioned)")
list(SORT exported)

file(READ ${HEADER} header)
string(REGEX MATCHALL "\nMOEFERRY_API [^(]+" declared "${header}")
list(TRANSFORM declared REPLACE ".*[ \n](moeferry_[a-z_]+)$" "\\1 (versioned)")
list(SORT declared)

if(NOT declared OR NOT exported STREQUAL declared)
  message(FATAL_ERROR "exported: ${exported}\ndeclared: ${declared}")
endif()
