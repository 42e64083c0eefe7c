# Finds OpenBLAS: the system's, or for a wheel PyPI's scipy-openblas32. That build needs no other
# library, and its prefixed symbols cannot be confused with NumPy's or PyTorch's BLAS.
#
# Defines OpenBLAS_FOUND, OPENBLAS_LIBRARY and the target OpenBLAS::OpenBLAS.
if(SKBUILD)
  # pip's build environment moves, so a build folder must not remember it.
  unset(OPENBLAS_LIBRARY CACHE)
  unset(OPENBLAS_INCLUDE_DIR CACHE)
  find_library(OPENBLAS_LIBRARY scipy_openblas PATH_SUFFIXES scipy_openblas32/lib)
  if(NOT OPENBLAS_LIBRARY)
    message(FATAL_ERROR "A wheel needs the Python package scipy-openblas32. Install the build "
                        "requirements in pyproject.toml, or build with isolation.")
  endif()
  cmake_path(GET OPENBLAS_LIBRARY PARENT_PATH openblas_folder)
  find_path(OPENBLAS_INCLUDE_DIR openblas_config.h PATHS ${openblas_folder}/../include NO_DEFAULT_PATH)
else()
  find_library(OPENBLAS_LIBRARY openblas)
  find_path(OPENBLAS_INCLUDE_DIR openblas_config.h PATH_SUFFIXES openblas)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(OpenBLAS REQUIRED_VARS OPENBLAS_LIBRARY OPENBLAS_INCLUDE_DIR)

if(OpenBLAS_FOUND AND NOT TARGET OpenBLAS::OpenBLAS)
  add_library(OpenBLAS::OpenBLAS INTERFACE IMPORTED)
  target_link_libraries(OpenBLAS::OpenBLAS INTERFACE ${OPENBLAS_LIBRARY})
  # For C++ alone, so that CUDA sources compile alike for a wheel, and come from the compiler cache.
  target_include_directories(OpenBLAS::OpenBLAS
    INTERFACE $<$<COMPILE_LANGUAGE:CXX>:${OPENBLAS_INCLUDE_DIR}>)
  if(SKBUILD)
    foreach(name cblas_sgemm openblas_get_num_threads openblas_get_parallel openblas_set_num_threads)
      target_compile_definitions(OpenBLAS::OpenBLAS
        INTERFACE $<$<COMPILE_LANGUAGE:CXX>:${name}=scipy_${name}>)
    endforeach()
  endif()
endif()
