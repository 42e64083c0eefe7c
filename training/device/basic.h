// Short forms of the operators that several parts of the trainer call.
#pragma once

#include "device/executor.h"

namespace trainer {

// A view with its last two dimensions swapped.
Tensor transposed(const Tensor& matrices);

// out = a b + addend. The addend is optional and may be `out`.
void matmul(Executor& executor, const Tensor& a, const Tensor& b, const Tensor& out,
            const Tensor& addend = {});

// Converts between float dtypes.
void copy(Executor& executor, const Tensor& source, const Tensor& destination);

void fill(Executor& executor, const Tensor& tensor, double value);

}  // namespace trainer
