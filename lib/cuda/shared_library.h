// A library that is opened at run time, so that libstepfuse loads on machines that lack it.
#pragma once

#include <dlfcn.h>

#include <string>

#include "core/error.h"

namespace stepfuse::cuda {

// A copy that the process already holds (PyTorch's, say) is the one found. It is never closed.
class SharedLibrary {
 public:
  // `remedy` tells the user what to do if it cannot be loaded.
  SharedLibrary(const std::string& name, const char* remedy)
      : handle_(dlopen(name.c_str(), RTLD_NOW)) {
    if (handle_ != nullptr) return;
    fail(STEPFUSE_BACKEND_FAILURE, "cannot load ", name, ": ", dlerror(), "; ", remedy);
  }

  template <class Function>
  Function* find(const char* symbol) const {
    void* address = dlsym(handle_, symbol);
    if (address == nullptr) fail(STEPFUSE_BACKEND_FAILURE, "cannot find ", symbol, ": ", dlerror());
    return reinterpret_cast<Function*>(address);
  }

 private:
  void* handle_;
};

}  // namespace stepfuse::cuda

// Declares a member with a function's name and type, found in the member `library`.
// NOLINTNEXTLINE(bugprone-macro-parentheses): declares a name
#define STEPFUSE_IMPORT(name) decltype(::name)* name = library.find<decltype(::name)>(#name)
