# Finds the headers of cuDNN 9 and of NVIDIA's frontend to it. Needs CUDAToolkit to have been found.
#
# Defines CudnnFrontend_FOUND, the target CudnnFrontend::CudnnFrontend, which does not link cuDNN,
# and Cudnn_LIBRARY if that is here too. To use copies in other places, add them to
# CMAKE_PREFIX_PATH.
if(NOT EXISTS "${CudnnFrontend_INCLUDE_DIR}") # as when it was in an earlier build environment of pip's
  unset(CudnnFrontend_INCLUDE_DIR CACHE)
endif()
find_path(CudnnFrontend_INCLUDE_DIR cudnn_frontend.h
  HINTS ${PROJECT_SOURCE_DIR}/.deps/cudnn-frontend/include)
find_path(Cudnn_INCLUDE_DIR cudnn_graph.h
  HINTS ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES nvidia/cudnn/include)
find_library(Cudnn_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${CUDAToolkit_LIBRARY_DIR})
mark_as_advanced(Cudnn_INCLUDE_DIR Cudnn_LIBRARY CudnnFrontend_INCLUDE_DIR)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(CudnnFrontend
  REQUIRED_VARS CudnnFrontend_INCLUDE_DIR Cudnn_INCLUDE_DIR)

if(CudnnFrontend_FOUND AND NOT TARGET CudnnFrontend::CudnnFrontend)
  add_library(CudnnFrontend::CudnnFrontend INTERFACE IMPORTED)
  # For C++ alone: ccache hashes nvcc's system folders, and pip's is new in every build.
  target_include_directories(CudnnFrontend::CudnnFrontend INTERFACE
    $<$<COMPILE_LANGUAGE:CXX>:${CudnnFrontend_INCLUDE_DIR}>
    $<$<COMPILE_LANGUAGE:CXX>:${Cudnn_INCLUDE_DIR}>)
  # Its bundled nlohmann-json would clash with the system's.
  target_compile_definitions(CudnnFrontend::CudnnFrontend INTERFACE CUDNN_FRONTEND_SKIP_JSON_LIB)
  target_link_libraries(CudnnFrontend::CudnnFrontend INTERFACE CUDA::cudart_static)
endif()
