# cmake -S examples/c -B build-example -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-example
cmake_minimum_required(VERSION 3.22)
project(stepfuse-example LANGUAGES C)

find_package(stepfuse 0.1 REQUIRED)

add_executable(train train.c)
target_compile_features(train PRIVATE c_std_99)
target_link_libraries(train PRIVATE stepfuse::stepfuse)
