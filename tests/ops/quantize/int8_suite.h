// What the INT8 tests share, above all the four operators that quantise.
#pragma once

#include "ops/quantize/int8_reference.h"
#include "support/suite.h"

namespace stepfuse::test {

extern const OperatorOf<stepfuse_int8_quantize_args> kInt8Quantize;
extern const OperatorOf<stepfuse_int8_rms_norm_args> kInt8RmsNorm;
extern const OperatorOf<stepfuse_int8_swiglu_forward_args> kInt8SwiGluForward;
extern const OperatorOf<stepfuse_int8_swiglu_backward_args> kInt8SwiGluBackward;

// Which outputs a call asks for.
struct Wanted {
  bool rows = true;
  bool balance = true;
  bool columns = true;
  bool y_columns = true;  // of SwiGLU's backward pass
};

inline constexpr Wanted kOnlyRows{true, false, false, false};
inline constexpr Wanted kOnlyColumns{false, false, true, true};

Wanted DrawWanted(OpTester& test);

// Its rows start on 16 bytes, whatever the conditions.
Tensor AlignedInt8(OpTester& test, int64_t rows, int64_t width);

stepfuse_int8_quantize_args QuantizeArgsFor(OpTester& test, const Tensor& x, Wanted wanted = {});

// Each makes a call on random inputs. `width` is that of x, or of SwiGLU's y.
using Quantizer = Call (*)(OpTester& test, Dtype dtype, int64_t rows, int64_t width, Wanted wanted);
Call DrawQuantize(OpTester& test, Dtype dtype, int64_t rows, int64_t width, Wanted wanted);
Call DrawRmsNorm(OpTester& test, Dtype dtype, int64_t rows, int64_t width, Wanted wanted);
Call DrawSwiGluForward(OpTester& test, Dtype dtype, int64_t rows, int64_t width, Wanted wanted);
Call DrawSwiGluBackward(OpTester& test, Dtype dtype, int64_t rows, int64_t width, Wanted wanted);
inline constexpr Quantizer kQuantizers[] = {DrawQuantize, DrawRmsNorm, DrawSwiGluForward,
                                            DrawSwiGluBackward};

// The rows of a shape in the shared tests. Padding multiplies the work on a narrow matrix, so the
// very many are cut down, the more so on the CPU, which has one method for any number.
int64_t ContractRows(OpTester& test, const Shape& shape);

// Puts a NaN and each infinity into each float input in turn. A float output must show it.
void CheckSpecialValuesAreShown(OpTester& test, const Call& call);

// Expects a refusal that blames `field`.
void ExpectRefusal(OpTester& test, const Call& call, stepfuse_status status,
                   stepfuse_error_kind kind, const char* field);

}  // namespace stepfuse::test

// As TEST_OPERATOR, but on cuda_portable too, which has another product and no clusters.
#define TEST_INT8_OPERATOR(name, exercise, max_width) \
  DECLARE_FIXTURE(name, true);                        \
  INSTANTIATE_ON(name, Contract, ContractParams(true, exercise, max_width))

// Expects `op` to refuse `args` once `field` is `value`, with STEPFUSE_<status> and
// STEPFUSE_ERROR_<kind>, and to blame the field `blamed`.
#define EXPECT_REFUSAL(test, op, args, field, value, status, kind, blamed)                 \
  [&] {                                                                                    \
    auto changed = (args);                                                                 \
    changed.field = (value);                                                               \
    ExpectRefusal(test, (op)(changed), STEPFUSE_##status, STEPFUSE_ERROR_##kind, #blamed); \
  }()
