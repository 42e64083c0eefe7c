// Copies from global to shared memory that pass through no register.
#pragma once

#include "cuda/packet.cuh"

namespace stepfuse::cuda {

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Both addresses are aligned.
__device__ __forceinline__ void copy_async(Packet* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// The same, reading only the packet's first `bytes` bytes.
__device__ __forceinline__ void copy_async(Packet* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(bytes)
               : "memory");
}

// Makes a batch of this thread's copies since the last one.
__device__ __forceinline__ void end_copy_batch() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but this thread's last `pending` batches, which are at most 3.
__device__ __forceinline__ void await_copies(int pending) {
  if (pending == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
  if (pending == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (pending == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
  if (pending == 3) asm volatile("cp.async.wait_group 3;" ::: "memory");
}

}  // namespace stepfuse::cuda
