# Language standards, warnings, output folders, and whether CUDA is built.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wpedantic;-Wshadow>")
if(STEPFUSE_WARNINGS_AS_ERRORS)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Werror>"
                      "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()

# Compiles those of the target's sources that share a folder as one unit, since most of their time
# would go on the same headers. Names that are local to a file must then be unique in its folder.
function(stepfuse_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP
    UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")
  foreach(source IN LISTS ARGN)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

find_program(STEPFUSE_CCACHE ccache DOC "Compiler cache; OFF to do without")
foreach(language C CXX CUDA)
  if(STEPFUSE_CCACHE AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER)
    # Relative paths let every checkout share objects, including those that pip makes. The
    # sloppiness is what ccache requires for precompiled headers.
    set(CMAKE_${language}_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
      CCACHE_SLOPPINESS=pch_defines,time_macros ${STEPFUSE_CCACHE})
  endif()
endforeach()

# Not check_language(), which would take a broken toolkit for none and quietly build for the CPU.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(CMAKE_CUDA_COMPILER nvcc PATHS /usr/local/cuda/bin)
endif()
if(CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
  set(cuda_found ON)
else()
  set(cuda_found OFF)
endif()
# Before the option is cached, since a second attempt would take its default for the user's choice.
if(NOT cuda_found AND NOT DEFINED STEPFUSE_CUDA)
  execute_process(COMMAND nvidia-smi --list-gpus OUTPUT_VARIABLE gpus ERROR_QUIET)
  if(gpus MATCHES "^GPU " OR EXISTS /dev/nvidiactl)
    message(FATAL_ERROR
      "This machine has an NVIDIA GPU but no CUDA toolkit: nvcc is neither on PATH nor in "
      "/usr/local/cuda/bin. To use the GPU, install the CUDA toolkit 12.4 or later, or set CUDACXX "
      "to its nvcc. To build for the CPU alone, pass -DSTEPFUSE_CUDA=OFF to CMake:\n"
      "  CMAKE_ARGS=-DSTEPFUSE_CUDA=OFF pip install ...\n"
      "  make CMAKE_ARGS=-DSTEPFUSE_CUDA=OFF\n")
  endif()
endif()
option(STEPFUSE_CUDA "Build the CUDA back end" ${cuda_found})

# The first GPU's architecture. Where there is no GPU that the kernels support, an everyday build
# takes Hopper's. pip's, which may be making an image for another machine, takes the fewest that serve
# every supported GPU. Ada can run sm_80's code, but that has no instruction to convert to FP8.
function(stepfuse_local_architecture result)
  if(SKBUILD)
    set(${result} 80-real 89-real 90 PARENT_SCOPE)
  else()
    set(${result} 90 PARENT_SCOPE)
  endif()
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET)
  if(capabilities MATCHES "^([0-9]+)\\.([0-9])")
    if(CMAKE_MATCH_1 GREATER_EQUAL 8)
      set(${result} ${CMAKE_MATCH_1}${CMAKE_MATCH_2} PARENT_SCOPE)
    else()
      message(WARNING "This GPU has compute capability ${CMAKE_MATCH_0}; stepfuse needs 8.0.")
    endif()
  endif()
endfunction()

if(STEPFUSE_CUDA)
  if(STEPFUSE_ALL_GPUS)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90-real 100-real 120-real 90-virtual)
  elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    stepfuse_local_architecture(architecture)
    set(CMAKE_CUDA_ARCHITECTURES ${architecture} CACHE STRING "GPU architectures to compile for")
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit 12.4 REQUIRED)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
  if(CMAKE_VERSION VERSION_LESS 3.25.2) # which does not know nvcc's flag for C++20
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--extended-lambda>")
  if(STEPFUSE_ALL_GPUS)
    # This halves the wheel, which an index limits to 100 MB. The driver must be CUDA 12.4's or later.
    add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:--compress-mode=size>)
  endif()
  message(STATUS "Back ends: CPU, and CUDA for architectures ${CMAKE_CUDA_ARCHITECTURES}")
else()
  message(STATUS "Back ends: CPU only")
endif()
