file(GLOB_RECURSE sources CONFIGURE_DEPENDS api/*.cpp core/*.cpp cpu/*.cpp ops/*.cpp)
set(cudnn ops/attention/sdpa/cudnn)
list(FILTER sources EXCLUDE REGEX "/${cudnn}/(graph|imports|absent).cpp$")
add_library(stepfuse SHARED ${sources} gemm/openblas.cpp gemm/int8/cpu.cpp)
add_library(stepfuse::stepfuse ALIAS stepfuse)

target_include_directories(stepfuse
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include/c_api>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(stepfuse PRIVATE STEPFUSE_WITH_CUDA=$<BOOL:${STEPFUSE_CUDA}>)
target_compile_options(stepfuse PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno;-fno-semantic-interposition>")
target_link_libraries(stepfuse PRIVATE OpenMP::OpenMP_CXX OpenBLAS::OpenBLAS)
target_link_options(stepfuse PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined)
set_target_properties(stepfuse PROPERTIES
  VERSION ${STEPFUSE_ABI_MAJOR}.${STEPFUSE_VERSION}
  SOVERSION ${STEPFUSE_ABI_MAJOR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

if(STEPFUSE_CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS cuda/*.cpp cuda/*.cu ops/*.cu)
  # Its instructions exist on one architecture alone, which a target must name for all its files.
  add_library(stepfuse_hopper OBJECT gemm/hopper/bf16.cu gemm/hopper/int8.cu)
  set_target_properties(stepfuse_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(stepfuse_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
  target_include_directories(stepfuse_hopper PRIVATE $<TARGET_PROPERTY:stepfuse,INCLUDE_DIRECTORIES>)
  target_sources(stepfuse PRIVATE
    ${cuda_sources} gemm/cublaslt.cpp gemm/int8/norm.cu gemm/int8/portable.cu
    $<TARGET_OBJECTS:stepfuse_hopper>)
  if(CudnnFrontend_FOUND)
    # The frontend is large and only describes graphs: optimising it costs minutes and gains nothing.
    # It is linked last, so that no other file gets its unoptimised copy of a template.
    target_sources(stepfuse PRIVATE ${cudnn}/imports.cpp ${cudnn}/graph.cpp)
    set_source_files_properties(${cudnn}/graph.cpp PROPERTIES COMPILE_OPTIONS -O0)
    target_link_libraries(stepfuse PRIVATE CudnnFrontend::CudnnFrontend)
  else()
    target_sources(stepfuse PRIVATE ${cudnn}/absent.cpp)
  endif()
  # NVIDIA's libraries are opened when they are first needed, so this one loads without them.
  target_link_libraries(stepfuse PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
  set_property(TARGET stepfuse APPEND PROPERTY BUILD_RPATH ${STEPFUSE_NVIDIA_FOLDERS})
endif()
