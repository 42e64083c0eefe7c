#include "api/entry.h"
#include "ops/tensor/embedding/op.h"

namespace stepfuse {
namespace {

Values parse_ids(const Tensor& ids, const Tensor& vectors) {
  check_below_2_31(ids, ids.count(), "elements");
  vectors.ranked(ids.required().index().rank() + 1, ids.rank() + 1);
  return ids.shaped(vectors.leading_shape()).values();
}

// Returns the vocabulary.
int64_t check_table(const Tensor& table, const Tensor& vectors) {
  const int64_t vocab = table.parameter_of(vectors).ranked(2, 2).size(0);
  check_below_2_31(table.shaped({vocab, vectors.width()}), vocab, "rows");
  return vocab;
}

}  // namespace

EmbeddingForward EmbeddingForward::parse(const stepfuse_embedding_forward_args& args,
                                         Arguments& check) {
  const Tensor weight = check.input("weight", args.weight).required();
  const Tensor y = check.output("y", args.y).required().floating();
  EmbeddingForward op;
  op.index = parse_ids(check.input("ids", args.ids), y);
  op.rows = y.row_count();
  op.width = y.width();
  op.source_rows = check_table(weight, y);
  op.source = weight.rows();
  op.out = y.rows();
  op.invalid_count =
      check.output("invalid_count", args.invalid_count).of({DType::kI32}).single().values();
  return op;
}

stepfuse_embedding_backward_args EmbeddingBackward::defaults() {
  stepfuse_embedding_backward_args args{};
  args.padding_index = -1;
  return args;
}

EmbeddingBackward EmbeddingBackward::parse(const stepfuse_embedding_backward_args& args,
                                           Arguments& check) {
  const Tensor dy = check.input("dy", args.dy).required().floating();
  const Tensor dweight = check.output("dweight", args.dweight);
  EmbeddingBackward op;
  op.ids = parse_ids(check.input("ids", args.ids), dy);
  op.tokens = dy.row_count();
  op.width = dy.width();
  op.vocab = dweight ? check_table(dweight, dy) : 0;
  op.dy = dy.rows();
  op.dweight = dweight.rows();
  op.padding_index = args.padding_index;
  op.accumulate = flag("accumulate", args.accumulate);
  return op;
}

WorkspaceSize EmbeddingBackward::workspace(Backend backend) const {
  if (backend == Backend::kCpu || !dweight || tokens == 0) return {};
  // The keys, and a bound on what CUB's merge sort wants: a copy of them and a word for each tile.
  // Its own answer needs a GPU.
  Workspace counter;
  counter.take<uint64_t>(tokens);
  counter.take<uint64_t>(tokens + tokens / 32 + 512);
  return WorkspaceSize::exactly(counter.used());
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_embedding_forward, EmbeddingForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_embedding_backward, EmbeddingBackward)
