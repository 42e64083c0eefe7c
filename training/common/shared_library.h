// A library that is opened on first use, so that the trainer starts on machines that lack it.
#pragma once

#include <dlfcn.h>

#include <string>

#include "common/error.h"

namespace trainer {

// It is never closed.
class SharedLibrary {
 public:
  // `remedy` tells the user what to do if it cannot be loaded.
  SharedLibrary(const std::string& name, const std::string& remedy)
      : handle_(dlopen(name.c_str(), RTLD_NOW)) {
    if (handle_ == nullptr) fail("cannot load {}: {}; {}", name, dlerror(), remedy);
  }

  template <class Function>
  Function* find(const char* symbol) const {
    void* address = dlsym(handle_, symbol);
    if (address == nullptr) fail("cannot find {}: {}", symbol, dlerror());
    return reinterpret_cast<Function*>(address);
  }

 private:
  void* handle_;
};

}  // namespace trainer

// The function `name` of `library`, with the type that its header gives it.
#define TRAINER_IMPORT(library, name) (library).find<decltype(::name)>(#name)
