/* Trains a small Qwen3-style transformer to predict the next byte of a file.
 *
 *   cc train.c $(pkg-config --cflags --libs stepfuse) -o train
 *   ./train [--gpu] [FILE [STEPS]]
 *
 * With no file it reads its own source. The CPU computes in fp32, and a GPU in bf16. Memory is
 * allocated by the end of the first step, and lasts until the program ends. */
#include <assert.h>
#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <stepfuse.h>
#include <string.h>

enum { kVocab = 256, kLayers = 2, kHidden = 64, kIntermediate = 192 };
enum { kHeads = 4, kKvHeads = 2, kHeadDim = 32, kQkvWidth = (kHeads + 2 * kKvHeads) * kHeadDim };
enum { kBatch = 8, kSeq = 64, kTokens = kBatch * kSeq };
enum { kMaxParameters = 16 * kLayers, kMaxTemporaries = 32 * kLayers };
static const double kLearningRate = 3e-3, kNormEps = 1e-6;

/* ---- Calling the library ---- */

typedef stepfuse_tensor Tensor;
static const Tensor kNone; /* an optional tensor that is not given */

static stepfuse_backend backend = STEPFUSE_BACKEND_CPU;
static stepfuse_dtype dtype = STEPFUSE_DTYPE_F32; /* of weights and activations */
static stepfuse_launch launch;

static void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("error: ", stderr);
  vfprintf(stderr, format, arguments);
  fputs("\n", stderr);
  va_end(arguments);
  exit(EXIT_FAILURE);
}

static void check(stepfuse_status status) {
  if (status != STEPFUSE_OK) fail("%s", stepfuse_last_error());
}

/* An operator never allocates: it says how much scratch memory it wants. */
static void reserve(stepfuse_workspace_size size) {
  if (size.preferred_bytes <= launch.workspace_bytes) return;
  check(stepfuse_memory_free(launch.context, launch.workspace));
  check(stepfuse_memory_allocate(launch.context, size.preferred_bytes, &launch.workspace));
  launch.workspace_bytes = size.preferred_bytes;
}

/* Every operator is an argument struct and three functions, so one macro serves them all. After the
 * operator's name come assignments to `args`, whose other fields keep their defaults. */
#define RUN(op, ...)                                         \
  do {                                                       \
    stepfuse_##op##_args args;                               \
    stepfuse_workspace_size size;                            \
    check(stepfuse_##op##_init(&args, sizeof args));         \
    __VA_ARGS__;                                             \
    check(stepfuse_##op##_workspace(backend, &args, &size)); \
    reserve(size);                                           \
    check(stepfuse_##op(&launch, &args));                    \
  } while (0)

/* The arguments `rank, shape`, from a list of sizes. */
#define SHAPE(...) sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), ((int64_t[]){__VA_ARGS__})

static Tensor zeros(stepfuse_dtype type, int rank, const int64_t* shape) {
  Tensor tensor;
  check(stepfuse_tensor_init(&tensor, NULL, type, rank, shape));
  const uint64_t bytes = shape[0] * tensor.strides[0] * stepfuse_dtype_size(type);
  check(stepfuse_memory_allocate(launch.context, bytes, &tensor.data));
  return tensor;
}

/* Every step asks for the same tensors in the same order, so only the first allocates them. */
static Tensor temporaries[kMaxTemporaries];
static int temporary_count;

static Tensor temporary(stepfuse_dtype type, int rank, const int64_t* shape) {
  assert(temporary_count < kMaxTemporaries);
  Tensor* tensor = &temporaries[temporary_count++];
  if (tensor->data == NULL) *tensor = zeros(type, rank, shape);
  return *tensor;
}

static Tensor activation(int64_t width) { return temporary(dtype, SHAPE(kTokens, width)); }
static Tensor scalar(void) { return temporary(STEPFUSE_DTYPE_F32, SHAPE(1)); }

/* Views `count` heads of an activation, from head `first`, as [batch, seq, count, head_dim]. */
static Tensor heads(Tensor x, int64_t first, int64_t count) {
  char* data = (char*)x.data + first * kHeadDim * stepfuse_dtype_size(dtype);
  const int64_t all = x.shape[1] / kHeadDim;
  check(stepfuse_tensor_init(&x, data, dtype, SHAPE(kBatch, kSeq, all, kHeadDim)));
  x.shape[2] = count;
  return x;
}

static Tensor queries(Tensor qkv) { return heads(qkv, 0, kHeads); }
static Tensor keys(Tensor qkv) { return heads(qkv, kHeads, kKvHeads); }
static Tensor values(Tensor qkv) { return heads(qkv, kHeads + kKvHeads, kKvHeads); }

/* ---- Parameters ---- */

/* A weight, its gradient, its fp32 master copy and its moments are just what AdamW takes. */
typedef stepfuse_adamw_args Parameter;

static Parameter parameters[kMaxParameters];
static int parameter_count;

/* A matrix starts random and decays. A norm's gain starts at 1 and does not. */
static const Parameter* new_parameter(int rank, const int64_t* shape) {
  assert(parameter_count < kMaxParameters);
  Parameter* p = &parameters[parameter_count++];
  check(stepfuse_adamw_init(p, sizeof *p));
  p->param = zeros(dtype, rank, shape);
  p->master = zeros(STEPFUSE_DTYPE_F32, rank, shape);
  p->grad = zeros(STEPFUSE_DTYPE_F32, rank, shape);
  p->exp_avg = zeros(STEPFUSE_DTYPE_F32, rank, shape);
  p->exp_avg_sq = zeros(STEPFUSE_DTYPE_F32, rank, shape);
  p->lr.value = kLearningRate;
  p->weight_decay = rank == 2 ? 0.1 : 0;
  RUN(fill, args.out = p->master, args.distribution = STEPFUSE_DISTRIBUTION_NORMAL,
      args.shift = rank == 2 ? 0 : 1, args.scale = rank == 2 ? 0.02 : 0,
      args.seed = parameter_count);
  RUN(copy, args.x = p->master, args.out = p->param);
  return p;
}

/* Clips the gradients to a norm of 1 and takes a step. Returns their norm, on the device. */
static Tensor update_parameters(long step) {
  const Tensor sum = scalar(), norm = scalar(), factor = scalar();
  for (int i = 0; i < parameter_count; ++i) {
    RUN(sum_squares, args.x = parameters[i].grad, args.out = sum, args.accumulate = i > 0);
  }
  RUN(clip_factor, args.sum_squares = sum, args.max_norm = 1, args.norm = norm,
      args.factor = factor);
  for (int i = 0; i < parameter_count; ++i) {
    RUN(adamw, args = parameters[i], args.grad_factor.tensor = factor, args.step.value = step);
  }
  return norm;
}

/* ---- Layers. A forward pass saves in its layer what the backward pass needs ---- */

typedef struct {
  const Parameter* weight;
  Tensor x;
} Linear;

/* x weight^T + residual */
static Tensor linear_forward(Linear* layer, Tensor x, Tensor residual) {
  const Tensor weight = layer->weight->param, y = activation(weight.shape[0]);
  layer->x = x;
  RUN(matmul, args.a = x, args.b = weight, args.transpose_b = 1, args.addend = residual,
      args.out = y);
  return y;
}

static Tensor linear_backward(const Linear* layer, Tensor dy) {
  const Tensor dx = activation(layer->x.shape[1]);
  RUN(matmul, args.a = dy, args.transpose_a = 1, args.b = layer->x, args.out = layer->weight->grad);
  RUN(matmul, args.a = dy, args.b = layer->weight->param, args.out = dx);
  return dx;
}

typedef struct {
  const Parameter* gain;
  Tensor x, rstd;
} Norm;

static Tensor norm_forward(Norm* layer, Tensor x) {
  const Tensor y = activation(kHidden);
  layer->x = x;
  layer->rstd = temporary(STEPFUSE_DTYPE_F32, SHAPE(kTokens));
  RUN(rms_norm_forward, args.x = x, args.weight = layer->gain->param, args.eps = kNormEps,
      args.y = y, args.rstd = layer->rstd);
  return y;
}

/* Replaces dy with dx, and adds the gradient that reached x by the residual path. */
static Tensor norm_backward(const Norm* layer, Tensor dy, Tensor dresidual) {
  RUN(rms_norm_backward, args.dy = args.dx = dy, args.dsum = dresidual, args.x = layer->x,
      args.rstd = layer->rstd, args.weight = layer->gain->param, args.dweight = layer->gain->grad);
  return dy;
}

typedef struct {
  const Parameter *q_gain, *k_gain;
  Tensor qkv, q, k, y, lse;
} Attention;

static Tensor rope_cos, rope_sin;
static stepfuse_sdpa_plan *forward_plan, *backward_plan;

/* Where cuDNN cannot serve a case, the library's slower tiled kernels do, but only on request. */
static int needs_tiles(stepfuse_status planning) {
  if (planning == STEPFUSE_OK) return 0;
  if (planning != STEPFUSE_UNSUPPORTED) check(planning);
  fprintf(stderr, "using tiled attention: %s\n", stepfuse_last_error());
  return 1;
}

/* Each pass of attention needs a plan. The first call makes it, for every layer and step. */
static void use_forward_plan(stepfuse_sdpa_forward_args* args) {
  static int tiled;
  if (forward_plan == NULL && !tiled) {
    tiled = needs_tiles(stepfuse_sdpa_forward_plan(launch.context, args, &forward_plan));
  }
  args->plan = forward_plan;
  args->tiled = tiled;
}

static void use_backward_plan(stepfuse_sdpa_backward_args* args) {
  static int tiled;
  if (backward_plan == NULL && !tiled) {
    tiled = needs_tiles(stepfuse_sdpa_backward_plan(launch.context, args, &backward_plan));
  }
  args->plan = backward_plan;
  args->tiled = tiled;
}

/* RMSNorm and RoPE on each query and key, then causal attention with grouped heads. */
static Tensor attention_forward(Attention* layer, Tensor qkv) {
  layer->qkv = qkv;
  layer->q = temporary(dtype, SHAPE(kBatch, kSeq, kHeads, kHeadDim));
  layer->k = temporary(dtype, SHAPE(kBatch, kSeq, kKvHeads, kHeadDim));
  layer->y = activation(kHeads * kHeadDim);
  layer->lse = temporary(STEPFUSE_DTYPE_F32, SHAPE(kBatch, kHeads, kSeq));
  RUN(qk_norm_rope_forward, args.q = queries(qkv), args.k = keys(qkv),
      args.q_weight = layer->q_gain->param, args.k_weight = layer->k_gain->param,
      args.eps = kNormEps, args.cos = rope_cos, args.sin = rope_sin, args.q_out = layer->q,
      args.k_out = layer->k);
  RUN(sdpa_forward, args.q = layer->q, args.k = layer->k, args.v = values(qkv), args.causal = 1,
      args.y = heads(layer->y, 0, kHeads), args.lse = layer->lse, use_forward_plan(&args));
  return layer->y;
}

static Tensor attention_backward(const Attention* layer, Tensor dy) {
  const Tensor qkv = layer->qkv, dqkv = activation(kQkvWidth);
  RUN(sdpa_backward, args.dy = heads(dy, 0, kHeads), args.q = layer->q, args.k = layer->k,
      args.v = values(qkv), args.causal = 1, args.y = heads(layer->y, 0, kHeads),
      args.lse = layer->lse, args.dq = queries(dqkv), args.dk = keys(dqkv), args.dv = values(dqkv),
      use_backward_plan(&args));
  RUN(qk_norm_rope_backward, args.dq_out = args.dq = queries(dqkv),
      args.dk_out = args.dk = keys(dqkv), args.q = queries(qkv), args.k = keys(qkv),
      args.q_weight = layer->q_gain->param, args.k_weight = layer->k_gain->param,
      args.eps = kNormEps, args.cos = rope_cos, args.sin = rope_sin,
      args.dq_weight = layer->q_gain->grad, args.dk_weight = layer->k_gain->grad);
  return dqkv;
}

/* ---- The model ---- */

typedef struct {
  Norm attention_norm, mlp_norm;
  Linear qkv, out, gate_up, down;
  Attention attention;
  Tensor swiglu_input;
} Block;

static Tensor block_forward(Block* block, Tensor x) {
  Tensor h = norm_forward(&block->attention_norm, x);
  h = linear_forward(&block->qkv, h, kNone);
  h = attention_forward(&block->attention, h);
  x = linear_forward(&block->out, h, x);

  h = norm_forward(&block->mlp_norm, x);
  block->swiglu_input = linear_forward(&block->gate_up, h, kNone);
  h = activation(kIntermediate);
  RUN(swiglu_forward, args.gate_up = block->swiglu_input, args.y = h);
  return linear_forward(&block->down, h, x);
}

static Tensor block_backward(const Block* block, Tensor dx) {
  Tensor dh = linear_backward(&block->down, dx);
  const Tensor dgate_up = activation(2 * kIntermediate);
  RUN(swiglu_backward, args.dy = dh, args.gate_up = block->swiglu_input, args.dgate_up = dgate_up);
  dh = linear_backward(&block->gate_up, dgate_up);
  dx = norm_backward(&block->mlp_norm, dh, dx);

  dh = linear_backward(&block->out, dx);
  dh = attention_backward(&block->attention, dh);
  dh = linear_backward(&block->qkv, dh);
  return norm_backward(&block->attention_norm, dh, dx);
}

static const Parameter* embedding; /* and the output head, which is tied to it */
static Block blocks[kLayers];
static Norm final_norm;

static void create_model(void) {
  embedding = new_parameter(SHAPE(kVocab, kHidden));
  for (Block* block = blocks; block < blocks + kLayers; ++block) {
    block->attention_norm.gain = new_parameter(SHAPE(kHidden));
    block->qkv.weight = new_parameter(SHAPE(kQkvWidth, kHidden));
    block->attention.q_gain = new_parameter(SHAPE(kHeadDim));
    block->attention.k_gain = new_parameter(SHAPE(kHeadDim));
    block->out.weight = new_parameter(SHAPE(kHidden, kHeads * kHeadDim));
    block->mlp_norm.gain = new_parameter(SHAPE(kHidden));
    block->gate_up.weight = new_parameter(SHAPE(2 * kIntermediate, kHidden));
    block->down.weight = new_parameter(SHAPE(kHidden, kIntermediate));
  }
  final_norm.gain = new_parameter(SHAPE(kHidden));

  rope_cos = zeros(STEPFUSE_DTYPE_F32, SHAPE(kSeq, kHeadDim / 2));
  rope_sin = zeros(STEPFUSE_DTYPE_F32, SHAPE(kSeq, kHeadDim / 2));
  RUN(rope_table, args.cos = rope_cos, args.sin = rope_sin);
}

/* Writes every parameter's gradient. Returns the loss, on the device. */
static Tensor forward_and_backward(Tensor ids, Tensor targets) {
  Tensor x = activation(kHidden), dx = activation(kHidden), loss = scalar();
  RUN(embedding_forward, args.ids = ids, args.weight = embedding->param, args.y = x);
  for (int i = 0; i < kLayers; ++i) x = block_forward(&blocks[i], x);
  x = norm_forward(&final_norm, x);

  /* Given dx and dweight, the loss writes its gradients in the same pass. */
  RUN(linear_cross_entropy_forward, args.x = x, args.weight = embedding->param,
      args.target = targets, args.loss = loss, args.dx = dx, args.dweight = embedding->grad);

  dx = norm_backward(&final_norm, dx, kNone);
  for (int i = kLayers - 1; i >= 0; --i) dx = block_backward(&blocks[i], dx);
  RUN(embedding_backward, args.dy = dx, args.ids = ids, args.dweight = embedding->grad,
      args.accumulate = 1);
  return loss;
}

/* ---- Training ---- */

static unsigned char* read_text(const char* path, size_t* size) {
  FILE* file = fopen(path, "rb");
  if (file == NULL) fail("cannot read %s: %s", path, strerror(errno));
  unsigned char* text = NULL;
  for (*size = 0; !feof(file);) {
    const size_t room = *size + 4096;
    if ((text = realloc(text, *size + room)) == NULL) fail("%s does not fit in memory", path);
    *size += fread(text + *size, 1, room, file);
    if (ferror(file)) fail("cannot read %s: %s", path, strerror(errno));
  }
  fclose(file);
  if (*size <= kSeq) fail("%s has %zu bytes, expected at least %d", path, *size, kSeq + 1);
  return text;
}

/* Uploads the kSeq bytes that lie at each of `starts` in `text`. */
static Tensor upload_tokens(const unsigned char* text, const size_t starts[kBatch]) {
  static int32_t tokens[kTokens];
  for (int i = 0; i < kTokens; ++i) tokens[i] = text[starts[i / kSeq] + i % kSeq];
  const Tensor tensor = temporary(STEPFUSE_DTYPE_I32, SHAPE(kTokens));
  check(stepfuse_memory_upload(launch.context, launch.stream, tensor.data, tokens, sizeof tokens));
  return tensor;
}

static float download(Tensor one) {
  float value = 0;
  check(stepfuse_memory_download(launch.context, launch.stream, &value, one.data, sizeof value));
  return value;
}

static void train(const unsigned char* text, size_t size, long steps) {
  create_model();
  uint64_t random = 0;
  for (long step = 1; step <= steps; ++step) {
    size_t starts[kBatch];
    for (int i = 0; i < kBatch; ++i) {
      random = random * 6364136223846793005U + 1442695040888963407U; /* Knuth's generator */
      starts[i] = (random >> 24) % (size - kSeq);
    }
    temporary_count = 0;
    const Tensor ids = upload_tokens(text, starts);
    const Tensor loss = forward_and_backward(ids, upload_tokens(text + 1, starts));
    const Tensor norm = update_parameters(step);
    if (step == 1 || step % 20 == 0 || step == steps) {
      printf("step %4ld  loss %.4f  gradient norm %.4f\n", step, download(loss), download(norm));
      if (!isfinite(download(norm))) fail("training diverged");
    }
  }
}

int main(int argc, char** argv) {
  if (argc > 1 && strcmp(argv[1], "--gpu") == 0) {
    backend = STEPFUSE_BACKEND_CUDA;
    dtype = STEPFUSE_DTYPE_BF16;
    --argc, ++argv;
  }
  const char* path = argc > 1 ? argv[1] : __FILE__;
  char* rest = "";
  const long steps = argc > 2 ? strtol(argv[2], &rest, 10) : 300;
  if (argc > 3 || path[0] == '-' || steps < 1 || *rest != '\0') {
    fail("the arguments are [--gpu] [FILE [STEPS]], with at least 1 step");
  }
  size_t size = 0;
  unsigned char* text = read_text(path, &size);

  stepfuse_context_options options;
  check(stepfuse_context_options_init(&options, sizeof options));
  options.backend = backend;
  check(stepfuse_launch_init(&launch, sizeof launch));
  check(stepfuse_context_create(&options, &launch.context));
  check(stepfuse_stream_create(launch.context, &launch.stream));

  train(text, size, steps); /* which ends with a download, so no work is left in flight */

  stepfuse_sdpa_plan_destroy(forward_plan);
  stepfuse_sdpa_plan_destroy(backward_plan);
  check(stepfuse_stream_destroy(launch.context, launch.stream));
  stepfuse_context_destroy(launch.context);
  free(text);
  return EXIT_SUCCESS;
}
