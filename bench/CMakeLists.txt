find_package(benchmark REQUIRED)

add_executable(stepfuse-bench
  calls_attention.cpp
  calls_diffusion.cpp
  calls_fp8.cpp
  calls_gemms.cpp
  calls_layers.cpp
  calls_losses.cpp
  calls_rope.cpp
  calls_updates.cpp
  cases.cpp
  cases_further.cpp
  machine.cpp
  main.cpp
  scene.cpp
  timing.cpp
  verify.cpp)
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
endif()
