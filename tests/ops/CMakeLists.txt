file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(stepfuse-tests ${sources})
target_link_libraries(stepfuse-tests PRIVATE stepfuse-test-support GTest::gmock GTest::gtest_main
  OpenMP::OpenMP_CXX)
file(GLOB_RECURSE references *_reference.cpp)
set_source_files_properties(${references} PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
# Its reference is defined step by step, so a product must not be fused with a sum.
set_source_files_properties(quantize/conv_rot_test.cpp
  PROPERTIES COMPILE_OPTIONS -ffp-contract=off SKIP_PRECOMPILE_HEADERS ON)

# The library does not export its planners, so their tests build them again.
set(planners cuda/row_plan.cpp ops/attention/sdpa/cudnn/support.cpp
             ops/attention/sdpa/cudnn/trial.cpp)
list(TRANSFORM planners PREPEND ${PROJECT_SOURCE_DIR}/lib/)
target_sources(stepfuse-tests PRIVATE ${planners})
set_source_files_properties(row_plan_test.cpp attention/cudnn_rules_test.cpp ${planners}
  PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/lib)

# The references use one thread, so two shards can run side by side.
foreach(shard 0 1)
  add_test(NAME ops.cpu.${shard} COMMAND stepfuse-tests --gtest_brief=1 --gtest_filter=-*/cuda*)
  set_tests_properties(ops.cpu.${shard} PROPERTIES
    ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${shard}")
endforeach()
# One process for each GPU back end: one for each test would spend its time making CUDA contexts.
foreach(backend cuda cuda_portable)
  add_test(NAME ops.${backend} COMMAND stepfuse-tests --gtest_brief=1 --gtest_filter=*/${backend})
  set_tests_properties(ops.${backend} PROPERTIES
    LABELS gpu
    SKIP_REGULAR_EXPRESSION "No GPU to test on")
endforeach()
