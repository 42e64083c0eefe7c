# Everything but the command line, so that unit tests can link it.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
# Files for an optional dependency, and their no_* stand-ins, are added below.
list(FILTER sources EXCLUDE REGEX "/(cli/[^/]*|(cuda|nccl|no)_[^/]*)$")
add_library(stepfuse-trainer STATIC ${sources})
stepfuse_compile_by_folder(stepfuse-trainer ${sources})
target_include_directories(stepfuse-trainer PUBLIC .)
# Header-only fmt lets the binary run where the distribution has another version of it.
target_link_libraries(stepfuse-trainer
  PUBLIC stepfuse fmt::fmt-header-only nlohmann_json::nlohmann_json
  PRIVATE Asio::Asio OpenMP::OpenMP_CXX Threads::Threads ZLIB::ZLIB ${CMAKE_DL_LIBS})

if(STEPFUSE_CUDA)
  target_sources(stepfuse-trainer PRIVATE device/cuda_device.cpp)
  target_link_libraries(stepfuse-trainer PRIVATE CUDA::cudart_static)
else()
  target_sources(stepfuse-trainer PRIVATE device/no_cuda.cpp)
endif()

if(NCCL_FOUND)
  target_sources(stepfuse-trainer PRIVATE distributed/nccl_collectives.cpp)
  target_link_libraries(stepfuse-trainer PRIVATE NCCL::headers)
else()
  target_sources(stepfuse-trainer PRIVATE distributed/no_nccl.cpp)
endif()

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(stepfuse-train ${cli_sources})
stepfuse_compile_by_folder(stepfuse-train ${cli_sources})
target_link_libraries(stepfuse-train PRIVATE stepfuse-trainer CLI11::CLI11 toml11::toml11)
set_property(TARGET stepfuse-train APPEND PROPERTY BUILD_RPATH ${STEPFUSE_NVIDIA_FOLDERS})
