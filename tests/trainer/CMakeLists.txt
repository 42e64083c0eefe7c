file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(stepfuse-trainer-tests ${sources})
target_link_libraries(stepfuse-trainer-tests PRIVATE stepfuse-trainer GTest::gmock GTest::gtest_main)
add_test(NAME trainer COMMAND stepfuse-trainer-tests)
