#pragma once

#include <stepfuse/divergence.h>

#include "core/call.h"
#include "core/log_sum_exp.h"
#include "ops/loss/divergences.h"
#include "ops/loss/linear_head.h"
#include "ops/loss/row_reduction.h"

namespace stepfuse {

// What the passes over a token's logits find out. The logits are those after the temperature.
struct JsdTokenStats {
  LogSumExp student;
  LogSumExp teacher;
  // Sums of the elements' loss and dx, in double because a row may come in thousands of pieces.
  double loss;
  double dx;
};

// A softmax's logarithm. Subtracting the maximum first keeps it exact beside large logits.
class LogSoftmax {
 public:
  STEPFUSE_HOST_DEVICE explicit LogSoftmax(LogSumExp row)
      : max_(row.max), log_sum_(logf(row.sum)) {}
  STEPFUSE_HOST_DEVICE float operator()(float logit) const { return (logit - max_) - log_sum_; }

 private:
  float max_;
  float log_sum_;
};

struct JsdLoss {
  RowReduction reduction;
  Jsd formula;
  float inverse_temperature = 1;
  Scalar dloss;
  Values dtoken_loss;
  Values token_loss;

  InverseDivisor inverse_divisor;
  JsdTokenStats* stats = nullptr;

  STEPFUSE_HOST_DEVICE float gradient_scale(int64_t token) const {
    return dloss.get() * inverse_divisor.get() * dtoken_loss.get_or(token, 1) * inverse_temperature;
  }

  // Takes JSD's dx back through the student's log-softmax, whose result is x.
  STEPFUSE_HOST_DEVICE static float dlogit(float x, float dx, float sum_of_dx) {
    return dx - fast_exp(x) * sum_of_dx;
  }
};

// Some of the three passes over one piece of both models' logits. A pass takes a row's pieces in
// order, and needs the earlier passes to have seen the whole row, in this step or before.
struct JsdTile {
  enum Pass { kNormalize, kSum, kDifferentiate };

  JsdLoss loss;
  Piece piece;
  Rows logits;  // kDifferentiate replaces them with their gradient
  Rows teacher_logits;
  int first_pass = kNormalize;
  int end_pass = kNormalize;

  STEPFUSE_HOST_DEVICE bool makes(Pass pass) const { return first_pass <= pass && pass < end_pass; }

  STEPFUSE_HOST_DEVICE void record_normalizers(int64_t token, LogSumExp student,
                                               LogSumExp teacher) const {
    JsdTokenStats& whole = loss.stats[token];
    const bool first = piece.first_column == 0;
    whole.student = first ? student : LogSumExp::merge(whole.student, student);
    whole.teacher = first ? teacher : LogSumExp::merge(whole.teacher, teacher);
  }

  STEPFUSE_HOST_DEVICE void record_sums(int64_t token, double piece_loss, double piece_dx) const {
    JsdTokenStats& whole = loss.stats[token];
    const bool first = piece.first_column == 0;
    whole.loss = first ? piece_loss : whole.loss + piece_loss;
    whole.dx = first ? piece_dx : whole.dx + piece_dx;
    loss.token_loss.set(token, static_cast<float>(whole.loss));
  }
};

void run(CpuCall call, const JsdTile& tile);
void run(CudaCall call, const JsdTile& tile);

struct LinearJsd {
  JsdLoss loss;
  LinearHead student;
  LinearHead teacher;
  Values total_loss;

  bool wants_gradient() const { return student.dx || student.dweight; }
  bool has_work() const { return total_loss || loss.token_loss || wants_gradient(); }

  // The operands and steps with the scratch that does not depend on the chunk plan.
  struct Operands {
    JsdLoss loss;
    LinearHead student;
    LinearHead teacher;
    InvertDivisor invert_divisor;
    TotalLoss total;
  };
  Operands take_operands(Workspace& workspace, Backend backend) const;

  ChunkProblem chunk_problem(Backend backend) const;
  WorkspaceSize workspace(Backend backend) const;
};

}  // namespace stepfuse
