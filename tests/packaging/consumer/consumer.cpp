// Prints the product of [1 2] and [3 4]^T, which goes through the library's BLAS.
#include <stepfuse.h>

#include <iostream>

int main() {
  float a[] = {1, 2};
  float b[] = {3, 4};
  float out = 0;
  const int64_t row[] = {1, 2};
  const int64_t column[] = {2, 1};
  const int64_t single[] = {1, 1};

  stepfuse_context_options options;
  stepfuse_launch launch;
  stepfuse_matmul_args args;
  stepfuse_context_options_init(&options, sizeof options);
  stepfuse_launch_init(&launch, sizeof launch);
  stepfuse_matmul_init(&args, sizeof args);
  stepfuse_tensor_init(&args.a, a, STEPFUSE_DTYPE_F32, 2, row);
  stepfuse_tensor_init(&args.b, b, STEPFUSE_DTYPE_F32, 2, column);
  stepfuse_tensor_init(&args.out, &out, STEPFUSE_DTYPE_F32, 2, single);
  if (stepfuse_context_create(&options, &launch.context) != STEPFUSE_OK ||
      stepfuse_matmul(&launch, &args) != STEPFUSE_OK) {
    std::cerr << stepfuse_last_error() << '\n';
    return 1;
  }
  std::cout << out << '\n';
  stepfuse_context_destroy(launch.context);
}
