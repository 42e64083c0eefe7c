// Each task owns a tile of one head's queries or keys, and walks the tiles that it meets.
#include <vector>

#include "core/error.h"
#include "core/log_sum_exp.h"
#include "cpu/floats.h"
#include "cpu/loops.h"
#include "gemm/gemm.h"
#include "ops/attention/sdpa/plan.h"

namespace stepfuse::sdpa {
namespace {

constexpr int kTile = 128;

// A small dense matrix.
class Tile {
 public:
  Tile(int rows, int columns) : rows_(rows), columns_(columns), values_(rows * columns) {}
  // Tokens that are not wanted become zeros.
  Tile(const Rows& from, Span tokens, Span wanted, int columns) : Tile(tokens.size(), columns) {
    for (int row = 0; row < rows_; ++row) {
      if (wanted.holds(tokens.first + row)) cpu::load(from[tokens.first + row], (*this)[row]);
    }
  }

  std::span<float> operator[](int row) {
    return std::span(values_).subspan(row * columns_, columns_);
  }
  void scale_row(int row, float factor) {
    for (float& value : (*this)[row]) value *= factor;
  }
  void store(const Rows& to, Span tokens) {
    for (int row = 0; to && row < rows_; ++row) cpu::store(to[tokens.first + row], (*this)[row]);
  }

  // a b^T
  static Tile dots(const Tile& a, const Tile& b) {
    Tile out(a.rows_, b.rows_);
    multiply(CpuCall{}, a.rows_, b.rows_, a.columns_, {a.view()}, {b.view(), true}, out.view(),
             false);
    return out;
  }
  // Adds weights b, or weights^T b.
  void add(const Tile& weights, bool transposed, const Tile& b) {
    multiply(CpuCall{}, rows_, columns_, b.rows_, {weights.view(), transposed}, {b.view()}, view(),
             true);
  }

 private:
  Rows view() const { return {const_cast<float*>(values_.data()), DType::kF32, columns_}; }

  int rows_;
  int columns_;
  cpu::Floats values_;
};

// One query head of one sequence.
struct Head {
  const Attention& op;
  int batch;
  int head;

  Rows rows(Operand operand) const {
    return op[operand].of(batch, Attention::is_by_key(operand) ? head / op.group() : head);
  }
  Tile load(Operand operand, Span tokens, Span wanted) const {
    return {rows(operand), tokens, wanted, op.head_dim};
  }

  float lse(int query) const { return rows(kLse)[query].get(0); }
  int number_of(int query) const { return (batch * op.heads + head) * op.seq + query; }

  // Of the queries with the keys, and -inf where a query does not see a key.
  Tile scores(const Tile& q, Span queries, const Tile& k, Span keys) const {
    Tile scores = Tile::dots(q, k);
    for (int row = 0; row < queries.size(); ++row) {
      const Span seen = op.keys_of(queries.first + row);
      int key = keys.first;
      for (float& score : scores[row]) score = seen.holds(key++) ? op.scale * score : -kInfinity;
    }
    return scores;
  }
};

// Every pass cuts a sequence at the same places, so that the same GEMM rounds a score each time.
// The first and last tiles may therefore overhang the tokens.
template <class Body>
void for_each_tile(Span tokens, int length, const Body& body) {
  for (int first = tokens.first / kTile * kTile; first < tokens.end; first += kTile) {
    body(Span{first, std::min(first + kTile, length)});
  }
}

Span keys_met(const Attention& op, Span queries) {
  return {op.keys_of(queries.first).first, op.keys_of(queries.end - 1).end};
}

Span queries_met(const Attention& op, Span keys) {
  return {op.queries_of(keys.first).first, op.queries_of(keys.end - 1).end};
}

// Calls body(batch, head, tokens) for each tile of an operand, in parallel.
template <class Body>
void for_each_task(const Attention& op, Operand operand, const Body& body) {
  const int length = op.length_of(operand);
  const int heads = op.heads_of(operand);
  const int tiles = ceil_div(length, kTile);
  const int64_t work = int64_t{std::min(length, kTile)} * std::max(op.seq, op.kv_seq) * 8;
  cpu::for_each_row(op.batch * heads * tiles, work, [&](int64_t task) {
    const int first = static_cast<int>(task % tiles) * kTile;
    body(static_cast<int>(task / tiles / heads), static_cast<int>(task / tiles % heads),
         Span{first, std::min(first + kTile, length)});
  });
}

// Returns each query's total, and adds the weighted values to y, if there is one. The softmax is
// online: y is restated whenever a row's maximum rises.
std::vector<LogSumExp> weigh_keys(const Head& head, Span queries, Tile* y) {
  const Tile q = head.load(kQ, queries, queries);
  const Span met = keys_met(head.op, queries);
  std::vector<LogSumExp> totals(queries.size());
  for_each_tile(met, head.op.kv_seq, [&](Span keys) {
    Tile weights = head.scores(q, queries, head.load(kK, keys, met), keys);
    for (int row = 0; row < queries.size(); ++row) {
      LogSumExp& total = totals[row];
      const float earlier_max = total.max;
      total.raise_max(*std::ranges::max_element(weights[row]));
      if (y != nullptr) y->scale_row(row, std::exp(earlier_max - total.max));
      float sum = 0;
      for (float& weight : weights[row]) {
        sum += weight = weight == -kInfinity ? 0 : std::exp(weight - total.max);
      }
      total.sum += sum;
    }
    if (y != nullptr) y->add(weights, false, head.load(kV, keys, met));
  });
  return totals;
}

void attend(const Head& head, Span queries) {
  Tile y(queries.size(), head.op.head_dim);
  const std::vector<LogSumExp> totals = weigh_keys(head, queries, &y);
  for (int row = 0; row < queries.size(); ++row) {
    if (totals[row].sum != 0) y.scale_row(row, 1 / totals[row].sum);
    head.rows(kLse)[queries.first + row].set(0, totals[row].value());
  }
  y.store(head.rows(kY), queries);
}

void find_lse_residuals(const Head& head, Span queries, QueryTerms* terms) {
  std::vector<LogSumExp> totals;
  for (int query = queries.first; query < queries.end; ++query) {
    const float lse = head.lse(query);
    if (!is_coarse(lse, head.op.dtype())) continue;
    if (totals.empty()) totals = weigh_keys(head, queries, nullptr);
    terms[head.number_of(query)].lse_residual = totals[query - queries.first].beyond(lse);
  }
}

// Where a tile of queries meets a tile of keys in the backward pass.
struct Meeting {
  Tile q;
  Tile k;
  Tile dy;
  Tile weights;
  Tile ddots;  // the gradient of q k^T

  Meeting(const Head& head, Span queries, Span keys, const QueryTerms* terms)
      : q(head.load(kQ, queries, queries_met(head.op, keys))),
        k(head.load(kK, keys, keys_met(head.op, queries))),
        dy(head.load(kDy, queries, queries_met(head.op, keys))),
        weights(head.scores(q, queries, k, keys)),
        ddots(Tile::dots(dy, head.load(kV, keys, keys_met(head.op, queries)))) {
    for (int row = 0; row < queries.size(); ++row) {
      const int query = queries.first + row;
      const float lse = head.lse(query);
      const QueryTerms own = terms[head.number_of(query)];
      for (int column = 0; column < keys.size(); ++column) {
        float& weight = weights[row][column];
        float& ddot = ddots[row][column];
        if (weight == -kInfinity) {
          weight = ddot = 0;
        } else {
          weight = own.weight(weight, lse);
          ddot = head.op.scale * weight * (ddot - own.delta);
        }
      }
    }
  }
};

void query_gradients(const Head& head, Span queries, const QueryTerms* terms) {
  Tile dq(queries.size(), head.op.head_dim);
  for_each_tile(keys_met(head.op, queries), head.op.kv_seq, [&](Span keys) {
    const Meeting met(head, queries, keys, terms);
    dq.add(met.ddots, false, met.k);
  });
  dq.store(head.rows(kDq), queries);
}

void key_gradients(const Attention& op, int batch, int kv_head, Span keys,
                   const QueryTerms* terms) {
  Tile dk(keys.size(), op.head_dim);
  Tile dv(keys.size(), op.head_dim);
  for (int head = kv_head * op.group(); head < (kv_head + 1) * op.group(); ++head) {
    for_each_tile(queries_met(op, keys), op.seq, [&](Span queries) {
      const Meeting met({op, batch, head}, queries, keys, terms);
      if (op[kDk]) dk.add(met.ddots, true, met.q);
      if (op[kDv]) dv.add(met.weights, true, met.dy);
    });
  }
  dk.store(op[kDk].of(batch, kv_head), keys);
  dv.store(op[kDv].of(batch, kv_head), keys);
}

void check_offsets(const Attention& op) {
  for (int document = 0; document < op.documents; ++document) {
    if (op.is_sound(document)) continue;
    const int64_t first = op.offsets.get_integer(document);
    const int64_t end = op.offsets.get_integer(document + 1);
    if (document == 0 && first != 0) {
      invalid(Fault::kValue, "offsets", " starts at ", first, ", expected 0");
    }
    if (end < first) invalid(Fault::kValue, "offsets", " falls from ", first, " to ", end);
    if (end <= op.seq && end - first > op.longest) {
      invalid(Fault::kValue, "offsets", " has a document of ", end - first,
              " tokens, but longest is ", op.longest);
    }
    invalid(Fault::kValue, "offsets", " reaches ", end, ", expected it to end at q's ", op.seq,
            " tokens");
  }
}

}  // namespace

void run(CpuCall call, const Attention& op) {
  check_plan_is_for(op, std::nullopt);
  check_offsets(op);
  if (!op.is_backward) {
    return for_each_task(op, kY, [&](int batch, int head, Span queries) {
      attend({op, batch, head}, queries);
    });
  }
  QueryTerms* const terms = op.take_terms(call.workspace);
  cpu::for_each_row(op.query_count(), op.head_dim,
                    [&](int64_t query) { terms[query] = op.first_terms(query); });
  for_each_task(op, kLse, [&](int batch, int head, Span queries) {
    find_lse_residuals({op, batch, head}, queries, terms);
  });
  if (op[kDq]) {
    for_each_task(op, kDq, [&](int batch, int head, Span queries) {
      query_gradients({op, batch, head}, queries, terms);
    });
  }
  if (op[kDk] || op[kDv]) {
    for_each_task(op, kDk, [&](int batch, int kv_head, Span keys) {
      key_gradients(op, batch, kv_head, keys, terms);
    });
  }
}

}  // namespace stepfuse::sdpa
