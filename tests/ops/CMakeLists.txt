add_executable(stepfuse-tests
  core_test.cpp
  cross_entropy_test.cpp
  elementwise_test.cpp
  embedding_test.cpp
  group_norm_test.cpp
  kl_div_test.cpp
  linear_cross_entropy_test.cpp
  linear_loss_reference.cpp
  loss_reference.cpp
  matmul_test.cpp
  norm_reference.cpp
  optimizer_test.cpp
  qk_norm_rope_test.cpp
  rms_norm_test.cpp
  rope_reference.cpp
  rope_table_test.cpp
  rope_test.cpp
  softmax_test.cpp
  gated_test.cpp)
target_link_libraries(stepfuse-tests PRIVATE stepfuse-test-support GTest::gtest_main)
set_source_files_properties(linear_loss_reference.cpp loss_reference.cpp norm_reference.cpp
  PROPERTIES COMPILE_OPTIONS -O2)

# The library does not export the row planner, so its test builds it again.
set(row_plan_sources row_plan_test.cpp ${PROJECT_SOURCE_DIR}/lib/cuda/row_plan.cpp)
target_sources(stepfuse-tests PRIVATE ${row_plan_sources})
set_source_files_properties(${row_plan_sources}
  PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/lib)

# One process for each back end: one for each test would spend its time making CUDA contexts.
add_test(NAME ops.cpu COMMAND stepfuse-tests --gtest_brief=1 --gtest_filter=-*/cuda*)
foreach(backend cuda cuda_portable)
  add_test(NAME ops.${backend} COMMAND stepfuse-tests --gtest_brief=1 --gtest_filter=*/${backend})
  set_tests_properties(ops.${backend} PROPERTIES
    LABELS gpu
    SKIP_REGULAR_EXPRESSION "No GPU to test on")
endforeach()
