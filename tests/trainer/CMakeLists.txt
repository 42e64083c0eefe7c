add_executable(stepfuse-trainer-tests
  attention_test.cpp
  config_file_test.cpp
  control_test.cpp
  data_test.cpp
  disk_room_test.cpp
  divergence_test.cpp
  launch_test.cpp
  memory_test.cpp
  packing_test.cpp
  safetensors_test.cpp
  step_test.cpp)
target_link_libraries(stepfuse-trainer-tests PRIVATE stepfuse-trainer GTest::gmock GTest::gtest_main)
add_test(NAME trainer COMMAND stepfuse-trainer-tests)
