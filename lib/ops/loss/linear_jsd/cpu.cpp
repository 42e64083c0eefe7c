#include <vector>

#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/loss/linear_jsd/op.h"

namespace stepfuse {
namespace {

cpu::Floats load_tempered(const JsdTile& tile, const Values& logits) {
  cpu::Floats tempered = cpu::load(logits, tile.piece.columns);
  for (float& logit : tempered) logit *= tile.loss.inverse_temperature;
  return tempered;
}

void run_kept_row(const JsdTile& tile, int64_t row) {
  const int64_t token = tile.piece.first_row + row;
  const int64_t width = tile.piece.columns;
  const JsdTokenStats& stats = tile.loss.stats[token];
  const auto z = load_tempered(tile, tile.logits[row]);
  const auto teacher_z = load_tempered(tile, tile.teacher_logits[row]);
  if (tile.makes(JsdTile::kNormalize)) {
    tile.record_normalizers(token, LogSumExp::of(z), LogSumExp::of(teacher_z));
  }
  if (!tile.makes(JsdTile::kSum) && !tile.makes(JsdTile::kDifferentiate)) return;

  const LogSoftmax log_q(stats.student);
  const LogSoftmax log_p(stats.teacher);
  std::vector<DivergenceElement> elements(width);
  tile.loss.formula.with_form([&](const auto& form) {
    for (int64_t j = 0; j < width; ++j) elements[j] = form(log_q(z[j]), log_p(teacher_z[j]));
  });
  if (tile.makes(JsdTile::kSum)) {
    double loss = 0;
    double dx = 0;
    for (const DivergenceElement& element : elements) {
      loss += element.loss;
      dx += element.dx;
    }
    tile.record_sums(token, loss, dx);
  }
  if (!tile.makes(JsdTile::kDifferentiate)) return;

  const float scale = tile.loss.gradient_scale(token);
  cpu::store(tile.logits[row], width, [&](int64_t j) {
    return scale * JsdLoss::dlogit(log_q(z[j]), elements[j].dx, static_cast<float>(stats.dx));
  });
}

}  // namespace

void run(CpuCall /*call*/, const JsdTile& tile) {
  const Piece& piece = tile.piece;
  cpu::for_each_row(piece.rows, piece.columns, [&](int64_t row) {
    const int64_t token = piece.first_row + row;
    if (tile.loss.reduction.keeps(token)) return run_kept_row(tile, row);
    if (tile.makes(JsdTile::kSum)) tile.record_sums(token, 0, 0);
    if (tile.makes(JsdTile::kDifferentiate))
      cpu::store(tile.logits[row], cpu::Floats(piece.columns, 0));
  });
}

}  // namespace stepfuse
