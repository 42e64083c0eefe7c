cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES C CXX)

find_package(stepfuse 999 QUIET)
if(stepfuse_FOUND)
  message(FATAL_ERROR "stepfuse ${stepfuse_VERSION} passed for version 999")
endif()
find_package(stepfuse 0.1 REQUIRED)

foreach(language c cpp)
  add_executable(${language}-consumer consumer.${language})
  target_link_libraries(${language}-consumer PRIVATE stepfuse::stepfuse)
endforeach()
