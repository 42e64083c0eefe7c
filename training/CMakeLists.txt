find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

# Everything but the command line, so that unit tests can link it.
add_library(stepfuse-trainer STATIC
  attention/attention.cpp
  attention/fused_attention.cpp
  attention/plain_attention.cpp
  checkpoint/config_file.cpp
  checkpoint/json.cpp
  checkpoint/output_folder.cpp
  checkpoint/pretrained.cpp
  checkpoint/safetensors.cpp
  common/files.cpp
  common/tensor.cpp
  common/text.cpp
  data/batch.cpp
  data/dataset.cpp
  data/shuffle.cpp
  data/token_file.cpp
  device/cpu_device.cpp
  device/device.cpp
  memory/arena.cpp
  memory/packing.cpp
  memory/planned_arena.cpp
  memory/recording_arena.cpp
  model/block.cpp
  model/config.cpp
  model/initial_weights.cpp
  model/layers.cpp
  model/layout.cpp
  model/model.cpp
  model/rotary.cpp
  ops/basic.cpp
  ops/executor.cpp
  optimizer/adamw.cpp
  optimizer/local_store.cpp
  step/fit.cpp
  step/loop.cpp
  step/step.cpp)
target_include_directories(stepfuse-trainer PUBLIC .)
# Header-only fmt lets the binary run where the distribution has another version of it.
target_link_libraries(stepfuse-trainer
  PUBLIC stepfuse fmt::fmt-header-only
  PRIVATE nlohmann_json::nlohmann_json)

if(STEPFUSE_CUDA)
  target_sources(stepfuse-trainer PRIVATE device/cuda_device.cpp)
  target_link_libraries(stepfuse-trainer PRIVATE CUDA::cudart_static)
  list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
  find_package(CudnnFrontend)
else()
  target_sources(stepfuse-trainer PRIVATE device/no_cuda.cpp)
endif()

if(CudnnFrontend_FOUND)
  target_sources(stepfuse-trainer PRIVATE attention/cudnn_kernels.cpp)
  target_link_libraries(stepfuse-trainer PRIVATE CudnnFrontend::CudnnFrontend)
  # The frontend is large and only describes graphs: optimising it costs minutes and gains nothing.
  set_source_files_properties(attention/cudnn_kernels.cpp PROPERTIES COMPILE_OPTIONS -O0)
else()
  target_sources(stepfuse-trainer PRIVATE attention/no_cudnn.cpp)
endif()

add_executable(stepfuse-train
  cli/main.cpp
  cli/options.cpp
  cli/progress.cpp
  cli/run.cpp
  cli/summary.cpp)
target_link_libraries(stepfuse-train PRIVATE stepfuse-trainer CLI11::CLI11)
