// Defines the functions of cuDNN and NVRTC that the frontend calls, each passing its call on to a
// library that is opened on first use. The linker names any that a newer frontend adds.
//
// The frontend's own dynamic-loading mode would need a shared CUDA runtime beside our static one,
// and refuses a machine that has both CUDA 12's and CUDA 13's.
#include <cuda_runtime_api.h>

// Hidden, so that NVIDIA's libraries never take these definitions for their own.
#pragma GCC visibility push(hidden)
#include <cudnn.h>
#include <nvrtc.h>
#pragma GCC visibility pop

#include "cuda/shared_library.h"

namespace {

using stepfuse::cuda::SharedLibrary;

const SharedLibrary& nvrtc() {
  static const SharedLibrary library("libnvrtc.so." + std::to_string(CUDART_VERSION / 1000),
                                     "cuDNN compiles its attention kernels with that NVRTC");
  return library;
}

const SharedLibrary& cudnn() {
  static const SharedLibrary library("libcudnn.so." + std::to_string(CUDNN_MAJOR),
                                     "install that cuDNN, as from PyPI's nvidia-cudnn packages");
  // cuDNN opens NVRTC by name, and does not search where we do.
  nvrtc();
  return library;
}

}  // namespace

#define FORWARD(library, name, ...)                                      \
  static auto* const function = library().find<decltype(::name)>(#name); \
  return function(__VA_ARGS__)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the headers' vary by version

size_t cudnnGetVersion() { FORWARD(cudnn, cudnnGetVersion, ); }
const char* cudnnGetErrorString(cudnnStatus_t status) {
  FORWARD(cudnn, cudnnGetErrorString, status);
}
void cudnnGetLastErrorString(char* message, size_t size) {
  FORWARD(cudnn, cudnnGetLastErrorString, message, size);
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { FORWARD(cudnn, cudnnCreate, handle); }
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) { FORWARD(cudnn, cudnnDestroy, handle); }
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  FORWARD(cudnn, cudnnSetStream, handle, stream);
}
cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  FORWARD(cudnn, cudnnGetStream, handle, stream);
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* descriptor) {
  FORWARD(cudnn, cudnnBackendCreateDescriptor, type, descriptor);
}
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  FORWARD(cudnn, cudnnBackendDestroyDescriptor, descriptor);
}
cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* elements) {
  FORWARD(cudnn, cudnnBackendSetAttribute, descriptor, name, type, count, elements);
}
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t requested,
                                       int64_t* count, void* elements) {
  FORWARD(cudnn, cudnnBackendGetAttribute, descriptor, name, type, requested, count, elements);
}
cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  FORWARD(cudnn, cudnnBackendFinalize, descriptor);
}
cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t variant_pack) {
  FORWARD(cudnn, cudnnBackendExecute, handle, plan, variant_pack);
}

// The rest are for parts of the frontend that attention links but does not run.

cudnnStatus_t cudnnCreateFilterDescriptor(cudnnFilterDescriptor_t* filter) {
  FORWARD(cudnn, cudnnCreateFilterDescriptor, filter);
}
cudnnStatus_t cudnnDestroyFilterDescriptor(cudnnFilterDescriptor_t filter) {
  FORWARD(cudnn, cudnnDestroyFilterDescriptor, filter);
}
cudnnStatus_t cudnnSetFilterNdDescriptor(cudnnFilterDescriptor_t filter, cudnnDataType_t dtype,
                                         cudnnTensorFormat_t format, int rank, const int shape[]) {
  FORWARD(cudnn, cudnnSetFilterNdDescriptor, filter, dtype, format, rank, shape);
}
cudnnStatus_t cudnnReorderFilterAndBias(cudnnHandle_t handle, cudnnFilterDescriptor_t filter,
                                        cudnnReorderType_t type, const void* weights,
                                        void* reordered_weights, int reorder_bias, const void* bias,
                                        void* reordered_bias) {
  FORWARD(cudnn, cudnnReorderFilterAndBias, handle, filter, type, weights, reordered_weights,
          reorder_bias, bias, reordered_bias);
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name,
                               int header_count, const char* const* headers,
                               const char* const* header_names) {
  FORWARD(nvrtc, nvrtcCreateProgram, program, source, name, header_count, headers, header_names);
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  FORWARD(nvrtc, nvrtcDestroyProgram, program);
}
nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  FORWARD(nvrtc, nvrtcCompileProgram, program, count, options);
}
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  FORWARD(nvrtc, nvrtcGetCUBINSize, program, size);
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  FORWARD(nvrtc, nvrtcGetCUBIN, program, cubin);
}
nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* size) {
  FORWARD(nvrtc, nvrtcGetPTXSize, program, size);
}
nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* ptx) {
  FORWARD(nvrtc, nvrtcGetPTX, program, ptx);
}
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  FORWARD(nvrtc, nvrtcGetProgramLogSize, program, size);
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  FORWARD(nvrtc, nvrtcGetProgramLog, program, log);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
