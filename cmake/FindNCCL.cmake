# Finds NCCL's header. Needs CUDAToolkit to have been found.
#
# Defines NCCL_FOUND, the target NCCL::headers, and NCCL_LIBRARY if that is here too. To use a copy
# in another place, set NCCL_ROOT.
find_path(NCCL_INCLUDE_DIR nccl.h
  HINTS ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES nvidia/nccl/include)
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${CUDAToolkit_LIBRARY_DIR})
mark_as_advanced(NCCL_INCLUDE_DIR NCCL_LIBRARY)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(NCCL REQUIRED_VARS NCCL_INCLUDE_DIR)

if(NCCL_FOUND AND NOT TARGET NCCL::headers)
  add_library(NCCL::headers INTERFACE IMPORTED)
  target_include_directories(NCCL::headers INTERFACE ${NCCL_INCLUDE_DIR})
  target_link_libraries(NCCL::headers INTERFACE CUDA::cudart_static)
endif()
