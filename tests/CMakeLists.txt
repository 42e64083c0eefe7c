find_package(GTest REQUIRED)

add_subdirectory(support)
add_subdirectory(ops)
add_subdirectory(abi)
if(STEPFUSE_BUILD_TRAINER)
  add_subdirectory(trainer)
endif()
