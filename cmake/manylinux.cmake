# Toolchain file for a wheel that runs wherever PyTorch's does: on glibc 2.28, with any libstdc++.
# `scripts/setup.sh wheel` fetches the compiler, which comes with that glibc's headers and libraries.
get_filename_component(tools ${CMAKE_CURRENT_LIST_DIR}/../.deps/manylinux/bin ABSOLUTE)
set(CMAKE_C_COMPILER ${tools}/x86_64-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${tools}/x86_64-conda-linux-gnu-g++)
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})

# zlib and the header-only libraries are the system's, as in any other build. Its headers come last,
# so that its glibc's stay unused.
set(CMAKE_CXX_FLAGS_INIT "-idirafter /usr/include")
set(CMAKE_LIBRARY_ARCHITECTURE x86_64-linux-gnu)

# The library exports only C, so its copy of libstdc++ never meets another in the process. With the
# new tags, LD_LIBRARY_PATH comes before the run path, as it does with a distribution's linker.
set(CMAKE_SHARED_LINKER_FLAGS_INIT "-static-libstdc++ -Wl,--enable-new-dtags")
# This linker would look for the library's dependencies under its sysroot, and not find OpenBLAS.
set(CMAKE_EXE_LINKER_FLAGS_INIT "${CMAKE_SHARED_LINKER_FLAGS_INIT} -Wl,--allow-shlib-undefined")
