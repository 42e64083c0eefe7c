# The public header is the one place that holds the version.
file(READ ${CMAKE_CURRENT_LIST_DIR}/../include/c_api/stepfuse/core.h core_header)
foreach(name VERSION_MAJOR VERSION_MINOR VERSION_PATCH ABI_MAJOR)
  string(REGEX MATCH "#define STEPFUSE_${name} ([0-9]+)" _ "${core_header}")
  set(STEPFUSE_${name} ${CMAKE_MATCH_1})
endforeach()
set(STEPFUSE_VERSION ${STEPFUSE_VERSION_MAJOR}.${STEPFUSE_VERSION_MINOR}.${STEPFUSE_VERSION_PATCH})
