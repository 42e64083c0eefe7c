/* What every operator shares: statuses, tensor views, contexts and launches.
 *
 * An operator is one argument struct and three functions:
 *
 *   stepfuse_<op>_init(&args, sizeof args)          sets struct_size and the defaults
 *   stepfuse_<op>_workspace(backend, &args, &size)  scratch bytes; needs no GPU and no data
 *   stepfuse_<op>(&launch, &args)                   runs it
 *
 * Growth. A struct that starts with struct_size only ever gains fields at its end. Each field is a
 * multiple of 8 bytes wide, so there is no padding. Fields beyond a caller's struct_size take their
 * defaults; non-zero bytes beyond the fields that this library knows are refused. In a field added
 * after the first release, zero is the default and means the behaviour before it.
 *
 * Execution. On the CUDA back end a call only enqueues work on the launch's stream. It never
 * allocates device memory, synchronises or reads a device value, so it can be captured in a CUDA
 * graph, and it leaves the caller's current device as it was. On the CPU back end a call returns
 * when the work is done. Results repeat bit for bit on the same machine, given the same context
 * options, workspace size, strides and pointer alignments (up to 256 bytes).
 *
 * Attention (sdpa.h) departs from this in two ways. On a GPU it runs from a plan, and making one
 * may compile, allocate and synchronise. And its backward pass there repeats only on request. The
 * functions of memory.h, which allocate and wait, are not operators.
 *
 * Threads. Any number of threads may call at once, on one context or several, provided that each
 * call in flight has its own workspace and outputs. A context must outlive the calls that use it.
 *
 * Types. Tensors are stored as F32, BF16 or F16 ("float" in these headers) or as I32 or I64
 * ("index"). Arithmetic is fp32 or better and each result is rounded once, to nearest even, unless
 * an operator says otherwise. T is the dtype of an operator's main input; a "parameter" is T or
 * F32.
 *
 * Layout. Any element-aligned pointer and any size work; 16-byte-aligned rows are fastest. Unless
 * an operator says otherwise, the last dimension has stride 1 and the others step through the rows
 * at one constant stride, which may be 0 in an input. A tensor of one value a row (rstd, say) steps
 * at one constant stride throughout, and a parameter of rank 1 is dense. Any other layout is
 * STEPFUSE_UNSUPPORTED. A row holds at most 2^30 elements; the number of rows and their stride are
 * below 2^31. Data may be null in a tensor with no elements.
 *
 * Aliasing. An output is a tensor whose comment begins, after any "optional", with "out" or "in and
 * out". The others are inputs, and are never written. An output may share memory with an input only
 * where its comment says "may be", and must then be the very same view. No tensor may lie in the
 * workspace. Overlaps are refused where they are plain to see, which interleaved views may not be.
 *
 * Gradients. Every gradient output is optional and costs nothing when absent. The gradient of a
 * parameter is T or F32, is summed in fp32 or better in a fixed order, and is overwritten unless
 * `accumulate` is set. */
#ifndef STEPFUSE_CORE_H
#define STEPFUSE_CORE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define STEPFUSE_VERSION_MAJOR 0
#define STEPFUSE_VERSION_MINOR 1
#define STEPFUSE_VERSION_PATCH 0
/* The number in the library's SONAME. Everything in these headers holds for as long as it does. */
#define STEPFUSE_ABI_MAJOR 1
#define STEPFUSE_MAX_RANK 8

typedef int32_t stepfuse_status;
enum {
  STEPFUSE_OK = 0,
  STEPFUSE_INVALID_ARGUMENT = 1,    /* the request makes no sense */
  STEPFUSE_UNSUPPORTED = 2,         /* it makes sense, but not in this layout, size or build */
  STEPFUSE_WORKSPACE_TOO_SMALL = 3, /* less than the least size */
  STEPFUSE_BACKEND_FAILURE = 4      /* CUDA, cuBLASLt or the host failed */
};

/* Why this thread's last failed call failed. Never null; valid until this thread next fails. After
 * any status but STEPFUSE_BACKEND_FAILURE, nothing was written or enqueued. The message starts
 * "<function>: ", and where one field is at fault, its name comes next. */
const char* stepfuse_last_error(void);

typedef int32_t stepfuse_error_kind;
enum {
  STEPFUSE_ERROR_OTHER = 0,       /* none of these; treat a kind that you do not know as this */
  STEPFUSE_ERROR_MISSING = 1,     /* a required tensor is not given */
  STEPFUSE_ERROR_COMBINATION = 2, /* the field needs another, or another rules it out */
  STEPFUSE_ERROR_DTYPE = 3,
  STEPFUSE_ERROR_SHAPE = 4,     /* a rank or a size, also one beyond a limit */
  STEPFUSE_ERROR_LAYOUT = 5,    /* strides or alignment */
  STEPFUSE_ERROR_NULL_DATA = 6, /* a tensor has elements but no data */
  STEPFUSE_ERROR_OVERLAP = 7,   /* a tensor shares memory with another, or with the workspace */
  STEPFUSE_ERROR_VALUE = 8,     /* an option, struct_size or a reserved word */
  STEPFUSE_ERROR_WORKSPACE = 9  /* the launch's workspace is null or too small */
};

/* What was wrong in this thread's last failed call, for callers that act on it. */
stepfuse_error_kind stepfuse_last_error_kind(void);
/* The name of the field at fault in that call, or "" if no one field is. Where two fields disagree,
 * it is the one that the message names first. Never null; valid until this thread next fails. */
const char* stepfuse_last_error_field(void);

/* "STEPFUSE_OK" and so on. Never null. */
const char* stepfuse_status_name(stepfuse_status status);

/* The loaded library's version, as major * 10000 + minor * 100 + patch. */
int32_t stepfuse_version(void);
/* The loaded library's STEPFUSE_ABI_MAJOR. */
int32_t stepfuse_abi_major(void);

typedef int32_t stepfuse_dtype;
enum {
  STEPFUSE_DTYPE_NONE = 0, /* the tensor is not given */
  STEPFUSE_DTYPE_F32 = 1,
  STEPFUSE_DTYPE_BF16 = 2,
  STEPFUSE_DTYPE_F16 = 3,
  STEPFUSE_DTYPE_I32 = 4,
  STEPFUSE_DTYPE_I64 = 5,
  STEPFUSE_DTYPE_U8 = 6,   /* masks, and bytes to copy */
  STEPFUSE_DTYPE_I8 = 7,   /* quantised values */
  STEPFUSE_DTYPE_E4M3 = 8, /* FP8, up to 448, with NaN but no infinity */
  STEPFUSE_DTYPE_E5M2 = 9  /* FP8, up to 57,344 */
};

/* Bytes an element, or 0 for an unknown dtype. */
int32_t stepfuse_dtype_size(stepfuse_dtype dtype);

/* 0 is false and 1 is true. */
typedef int64_t stepfuse_flag;

/* A borrowed view of memory on the context's device. All zero means "not given". */
typedef struct stepfuse_tensor {
  void* data;
  stepfuse_dtype dtype;
  int32_t rank; /* 0 is one element */
  int64_t shape[STEPFUSE_MAX_RANK];
  int64_t strides[STEPFUSE_MAX_RANK]; /* in elements, not negative */
  uint64_t reserved[4];               /* zero */
} stepfuse_tensor;

/* Makes `tensor` a dense row-major view of `data`. */
stepfuse_status stepfuse_tensor_init(stepfuse_tensor* tensor, void* data, stepfuse_dtype dtype,
                                     int32_t rank, const int64_t* shape);

/* A number that may change from step to step: `value`, or, when `tensor` is given, its one element
 * (of any dtype but FP8), read on the device when the operator runs. */
typedef struct stepfuse_scalar {
  double value;
  stepfuse_tensor tensor;
} stepfuse_scalar;

typedef int64_t stepfuse_backend;
enum { STEPFUSE_BACKEND_CPU = 1, STEPFUSE_BACKEND_CUDA = 2 };

/* 1 if this build of the library has the back end. Says nothing of whether a GPU is present. */
int32_t stepfuse_has_backend(stepfuse_backend backend);

/* A back end, a device and its library handles. */
typedef struct stepfuse_context stepfuse_context;

typedef struct stepfuse_context_options {
  uint64_t struct_size;
  stepfuse_backend backend;       /* default CPU */
  int64_t device;                 /* CUDA device number; default 0 */
  stepfuse_flag portable_kernels; /* use nothing newer than sm_80, whatever the GPU; default 0 */
} stepfuse_context_options;

stepfuse_status stepfuse_context_options_init(stepfuse_context_options* options, size_t size);
/* A GPU that cannot be used is an error that says why; the CPU never stands in for it. */
stepfuse_status stepfuse_context_create(const stepfuse_context_options* options,
                                        stepfuse_context** context);
/* Null is allowed. */
void stepfuse_context_destroy(stepfuse_context* context);

/* Where a call runs. */
typedef struct stepfuse_launch {
  uint64_t struct_size;
  stepfuse_context* context;
  void* stream;    /* a cudaStream_t, null for the default stream; ignored on the CPU */
  void* workspace; /* scratch on the context's device, of any alignment and contents */
  uint64_t workspace_bytes;
} stepfuse_launch;

stepfuse_status stepfuse_launch_init(stepfuse_launch* launch, size_t size);

/* Any size from least_bytes up works; more than preferred_bytes gains little. Both depend on the
 * shapes, strides, dtypes and options, and on which tensors are given, never on the data pointers.
 */
typedef struct stepfuse_workspace_size {
  uint64_t least_bytes;
  uint64_t preferred_bytes;
} stepfuse_workspace_size;

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_CORE_H */
