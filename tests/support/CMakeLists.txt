file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/cuda_stream.cpp$")
# An object library, because the shared tests register themselves and nothing refers to them.
add_library(stepfuse-test-support OBJECT ${sources})
target_include_directories(stepfuse-test-support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_link_libraries(stepfuse-test-support PUBLIC stepfuse GTest::gtest)

# Tests take longer to optimise than to run, apart from the loops over every element.
target_compile_options(stepfuse-test-support PUBLIC -O1)
set_source_files_properties(accuracy.cpp memory.cpp number.cpp random.cpp
  PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)

if(STEPFUSE_CUDA)
  target_sources(stepfuse-test-support PRIVATE cuda_stream.cpp)
  target_compile_definitions(stepfuse-test-support PRIVATE STEPFUSE_CUDA)
  target_link_libraries(stepfuse-test-support PUBLIC CUDA::cudart_static)
endif()
