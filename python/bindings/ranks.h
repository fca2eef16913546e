#pragma once

#include <memory>

#include "nybble/parallel/group.h"
#include "python/bindings/bindings.h"

namespace nybble::python {

// The engine's pointer to its group must not be one to a Python object, which only the GIL could let go of.
struct SharedGroup {
  std::shared_ptr<Group> group;
};

void bind_ranks(nb::module_& module);

}  // namespace nybble::python
