/* Memory, copies and streams on a context's device, for a program with no CUDA code of its own.
 * They work on the CPU too, so that one program serves both back ends.
 *
 * Operators do not need these: they take any pointer and stream of the device. On a GPU these are
 * plain CUDA pointers and streams, in its primary context, and serve every context of that GPU.
 *
 * These functions are not operators. They allocate and wait, so none may be called while a CUDA
 * graph is being captured. Any thread may call them, and they leave its current device as it was.
 * One that waits also reports a failure of the work that it waited for. A null stream is the
 * default stream, and the CPU ignores streams. */
#ifndef STEPFUSE_MEMORY_H
#define STEPFUSE_MEMORY_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Allocates zeroed memory, at a multiple of 256 and ready for any stream. `*data` is null after a
 * failure, and for 0 bytes. */
stepfuse_status stepfuse_memory_allocate(const stepfuse_context* context, uint64_t bytes,
                                         void** data);
/* Waits for all work on the device, then frees what stepfuse_memory_allocate gave there. Null is
 * allowed. */
stepfuse_status stepfuse_memory_free(const stepfuse_context* context, void* data);

/* Copies from the host to the device, after the work already on `stream`, and waits for the copy.
 * stepfuse_copy copies within a device. */
stepfuse_status stepfuse_memory_upload(const stepfuse_context* context, void* stream, void* to,
                                       const void* from, uint64_t bytes);
/* Copies from the device to the host, after the work already on `stream`, and waits for the copy.
 */
stepfuse_status stepfuse_memory_download(const stepfuse_context* context, void* stream, void* to,
                                         const void* from, uint64_t bytes);

/* Makes a stream for stepfuse_launch. Its work is ordered with no other stream's, not even the
 * default stream's. `*stream` is null after a failure, and on the CPU. */
stepfuse_status stepfuse_stream_create(const stepfuse_context* context, void** stream);
/* Destroys what stepfuse_stream_create gave. Work already on it still runs. Null is allowed. */
stepfuse_status stepfuse_stream_destroy(const stepfuse_context* context, void* stream);

/* Waits for the work on a stream. */
stepfuse_status stepfuse_stream_synchronize(const stepfuse_context* context, void* stream);
/* Waits for the work on every stream of the device. */
stepfuse_status stepfuse_device_synchronize(const stepfuse_context* context);

#ifdef __cplusplus
}
#endif

#endif /* STEPFUSE_MEMORY_H */
