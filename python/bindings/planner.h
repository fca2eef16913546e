#pragma once

#include "nybble/verify/first_use.h"

namespace nybble::python {

// Plans layers and operations for one device, and remembers which kernels it has checked there.
struct Planner {
  FirstUseCheck check;
  bool may_launch = true;  // not while a graph is being captured, nor for a GPU that is not here

  // `make(device)` constructs something that has a plan().
  template <class Make>
  auto plan(const Make& make) {
    while (true) {
      auto planned = make(check.device());
      if (!may_launch || check.passes(planned.plan())) return planned;
    }
  }
};

}  // namespace nybble::python
