#include "device/trace.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
namespace {
void nvtxRangePushA(const char* /*name*/) {}  // NOLINT(readability-identifier-naming)
void nvtxRangePop() {}                        // NOLINT(readability-identifier-naming)
}  // namespace
#endif

namespace trainer {

TraceRange::TraceRange(const std::string& name) { nvtxRangePushA(name.c_str()); }

TraceRange::~TraceRange() { nvtxRangePop(); }

}  // namespace trainer
