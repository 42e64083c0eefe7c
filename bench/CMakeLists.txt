find_package(benchmark REQUIRED)

file(GLOB cases CONFIGURE_DEPENDS cases/*.cpp)
add_executable(stepfuse-bench ${cases} case_list.cpp machine.cpp main.cpp timing.cpp verify.cpp
  workload.cpp)
target_include_directories(stepfuse-bench PRIVATE .)
target_link_libraries(stepfuse-bench PRIVATE stepfuse benchmark::benchmark)
target_compile_definitions(stepfuse-bench PRIVATE STEPFUSE_WITH_CUDA=$<BOOL:${STEPFUSE_CUDA}>)
# Nothing here is timed but the library, so a quick build matters more.
target_compile_options(stepfuse-bench PRIVATE -O1)

if(STEPFUSE_CUDA)
  target_sources(stepfuse-bench PRIVATE cuda_machine.cpp)
  target_link_libraries(stepfuse-bench PRIVATE CUDA::cudart_static)
endif()

if(STEPFUSE_BUILD_TESTS)
  # Each case checks its own results; this runs a few, and says nothing of their speed.
  add_test(NAME bench.cpu COMMAND stepfuse-bench --device=cpu "--benchmark_filter=^(fused|fp8|small)/")
  add_test(NAME bench.cpu.further
    COMMAND stepfuse-bench --device=cpu "--benchmark_filter=^(streaming|arithmetic|flash|chunked)/")
  add_test(NAME bench.cpu.int8
    COMMAND stepfuse-bench --device=cpu "--benchmark_filter=^int8/.*/128x(128|384)[x/]")
  add_test(NAME bench.cpu.lora
    COMMAND stepfuse-bench --device=cpu "--benchmark_filter=^lora/.*/128x192x128x16")
endif()
