/* Trains a character model, embedding -> RMSNorm -> fused linear cross-entropy, on one sentence.
 *
 *   cc train.c $(pkg-config --cflags --libs stepfuse) -o train && ./train */
#include <stdio.h>
#include <stdlib.h>
#include <stepfuse.h>

static const char kText[] = "the quick brown fox jumps over the lazy dog";
enum { kTokens = sizeof kText - 2, kVocab = 128, kWidth = 32, kSteps = 100 };

static stepfuse_launch launch;

static void check(stepfuse_status status) {
  if (status == STEPFUSE_OK) return;
  fprintf(stderr, "%s\n", stepfuse_last_error());
  exit(EXIT_FAILURE);
}

static void* allocate(size_t bytes) {
  void* memory = calloc(bytes, 1);
  if (memory == NULL) {
    perror("calloc");
    exit(EXIT_FAILURE);
  }
  return memory;
}

/* The library never allocates scratch memory: the caller asks how much a call wants. */
static void reserve(stepfuse_workspace_size size) {
  if (size.preferred_bytes <= launch.workspace_bytes) return;
  free(launch.workspace);
  launch.workspace = allocate(size.preferred_bytes);
  launch.workspace_bytes = size.preferred_bytes;
}

/* Every operator is an argument struct and three functions, so two macros serve them all. */
#define DECLARE(op, args)    \
  stepfuse_##op##_args args; \
  check(stepfuse_##op##_init(&args, sizeof args))

#define RUN(op, args)                                                     \
  do {                                                                    \
    stepfuse_workspace_size size;                                         \
    check(stepfuse_##op##_workspace(STEPFUSE_BACKEND_CPU, &args, &size)); \
    reserve(size);                                                        \
    check(stepfuse_##op(&launch, &args));                                 \
  } while (0)

/* A matrix, or with 0 columns a vector. It lives until the program ends. */
static stepfuse_tensor zeros(stepfuse_dtype dtype, int64_t rows, int64_t columns) {
  const int64_t shape[2] = {rows, columns};
  void* data = allocate((size_t)(rows * (columns ? columns : 1) * stepfuse_dtype_size(dtype)));
  stepfuse_tensor tensor;
  check(stepfuse_tensor_init(&tensor, data, dtype, columns ? 2 : 1, shape));
  return tensor;
}

static stepfuse_tensor floats(int64_t rows, int64_t columns) {
  return zeros(STEPFUSE_DTYPE_F32, rows, columns);
}

/* A weight with its gradient and moments is just what AdamW takes. */
static stepfuse_adamw_args parameter(int64_t rows, int64_t columns, double mean, uint64_t seed) {
  DECLARE(adamw, update);
  update.param = floats(rows, columns);
  update.grad = floats(rows, columns);
  update.exp_avg = floats(rows, columns);
  update.exp_avg_sq = floats(rows, columns);
  update.lr.value = 1e-2;

  DECLARE(fill, fill);
  fill.out = update.param;
  fill.distribution = STEPFUSE_DISTRIBUTION_NORMAL;
  fill.shift = mean;
  fill.scale = 0.02;
  fill.seed = seed;
  RUN(fill, fill);
  return update;
}

int main(void) {
  stepfuse_context_options options;
  check(stepfuse_context_options_init(&options, sizeof options));
  check(stepfuse_launch_init(&launch, sizeof launch));
  check(stepfuse_context_create(&options, &launch.context));

  const stepfuse_tensor ids = zeros(STEPFUSE_DTYPE_I32, kTokens, 0);
  const stepfuse_tensor targets = zeros(STEPFUSE_DTYPE_I32, kTokens, 0);
  for (int i = 0; i < kTokens; ++i) {
    ((int32_t*)ids.data)[i] = kText[i];
    ((int32_t*)targets.data)[i] = kText[i + 1];
  }
  enum { kTable, kGain, kHead, kParameters };
  stepfuse_adamw_args parameters[kParameters] = {
      parameter(kVocab, kWidth, 0, 1), parameter(kWidth, 0, 1, 2), parameter(kVocab, kWidth, 0, 3)};

  /* The arguments are set once, and each step runs them again. */
  DECLARE(embedding_forward, embed);
  embed.ids = ids;
  embed.weight = parameters[kTable].param;
  embed.y = floats(kTokens, kWidth);

  DECLARE(rms_norm_forward, norm);
  norm.x = embed.y;
  norm.weight = parameters[kGain].param;
  norm.y = floats(kTokens, kWidth);
  norm.rstd = floats(kTokens, 0);

  /* Given dx and dweight, the loss writes its gradients in the same pass. */
  DECLARE(linear_cross_entropy_forward, head);
  head.x = norm.y;
  head.weight = parameters[kHead].param;
  head.target = targets;
  head.loss = floats(1, 0);
  head.dx = floats(kTokens, kWidth);
  head.dweight = parameters[kHead].grad;

  DECLARE(rms_norm_backward, norm_back);
  norm_back.dy = head.dx;
  norm_back.x = norm.x;
  norm_back.weight = norm.weight;
  norm_back.rstd = norm.rstd;
  norm_back.dx = floats(kTokens, kWidth);
  norm_back.dweight = parameters[kGain].grad;

  DECLARE(embedding_backward, embed_back);
  embed_back.dy = norm_back.dx;
  embed_back.ids = ids;
  embed_back.dweight = parameters[kTable].grad;

  const float* loss = head.loss.data;
  float first_loss = 0;
  for (int step = 1; step <= kSteps; ++step) {
    RUN(embedding_forward, embed);
    RUN(rms_norm_forward, norm);
    RUN(linear_cross_entropy_forward, head);
    RUN(rms_norm_backward, norm_back);
    RUN(embedding_backward, embed_back);
    for (int i = 0; i < kParameters; ++i) {
      parameters[i].step.value = step;
      RUN(adamw, parameters[i]);
    }
    if (step == 1) first_loss = *loss;
    if (step == 1 || step % 20 == 0) printf("step %3d  loss %.4f\n", step, *loss);
  }
  stepfuse_context_destroy(launch.context);
  return *loss < first_loss / 2 ? EXIT_SUCCESS : EXIT_FAILURE;
}
