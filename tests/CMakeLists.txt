find_package(GTest REQUIRED)

add_subdirectory(support)
add_subdirectory(ops)
add_subdirectory(abi)
if(STEPFUSE_BUILD_TRAINER)
  add_subdirectory(trainer)
endif()

# Parsing these is otherwise 40% of the time that a test file takes to compile. A file with
# an optimisation level of its own must set SKIP_PRECOMPILE_HEADERS, or GCC 12 crashes.
foreach(target stepfuse-test-support stepfuse-tests)
  target_precompile_headers(${target} PRIVATE <gtest/gtest.h> <algorithm> <cmath> <functional>)
endforeach()
