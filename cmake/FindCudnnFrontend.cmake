# Finds cuDNN 9 and NVIDIA's header-only frontend to it. Needs CUDAToolkit to have been found.
#
# Defines CudnnFrontend_FOUND and the target CudnnFrontend::CudnnFrontend. To use copies in other
# places, add them to CMAKE_PREFIX_PATH.
find_path(Cudnn_INCLUDE_DIR cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(Cudnn_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${CUDAToolkit_LIBRARY_DIR})
find_path(CudnnFrontend_INCLUDE_DIR cudnn_frontend.h
  HINTS ${PROJECT_SOURCE_DIR}/.deps/cudnn-frontend/include)
# Not CUDA::nvrtc, which would make the program need a driver in order to start.
find_library(Nvrtc_LIBRARY nvrtc HINTS ${CUDAToolkit_LIBRARY_DIR})
mark_as_advanced(Cudnn_INCLUDE_DIR Cudnn_LIBRARY Nvrtc_LIBRARY CudnnFrontend_INCLUDE_DIR)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(CudnnFrontend
  REQUIRED_VARS CudnnFrontend_INCLUDE_DIR Cudnn_INCLUDE_DIR Cudnn_LIBRARY Nvrtc_LIBRARY)

if(CudnnFrontend_FOUND AND NOT TARGET CudnnFrontend::CudnnFrontend)
  add_library(CudnnFrontend::CudnnFrontend INTERFACE IMPORTED)
  target_include_directories(CudnnFrontend::CudnnFrontend
    INTERFACE ${CudnnFrontend_INCLUDE_DIR} ${Cudnn_INCLUDE_DIR})
  # Its bundled nlohmann-json would clash with the system's.
  target_compile_definitions(CudnnFrontend::CudnnFrontend INTERFACE CUDNN_FRONTEND_SKIP_JSON_LIB)
  target_link_libraries(CudnnFrontend::CudnnFrontend
    INTERFACE ${Cudnn_LIBRARY} ${Nvrtc_LIBRARY} CUDA::cudart_static)
endif()
