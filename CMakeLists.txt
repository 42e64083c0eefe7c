cmake_minimum_required(VERSION 3.22)

include(cmake/Version.cmake)
project(stepfuse VERSION ${STEPFUSE_VERSION} LANGUAGES C CXX)

option(STEPFUSE_BUILD_TRAINER "Build stepfuse-train" ON)
option(STEPFUSE_BUILD_TESTS "Build the tests" ON)
option(STEPFUSE_BUILD_BENCH "Build stepfuse-bench" OFF)
option(STEPFUSE_WARNINGS_AS_ERRORS "Fail the build on any compiler warning" OFF)

include(cmake/Toolchain.cmake)

enable_testing()
add_subdirectory(lib)
if(STEPFUSE_BUILD_TRAINER)
  add_subdirectory(training)
endif()
if(STEPFUSE_BUILD_BENCH)
  add_subdirectory(bench)
endif()
if(STEPFUSE_BUILD_TESTS)
  add_subdirectory(tests)
endif()
