#pragma once

#include "nybble/program/program.h"

namespace nybble {

// Joins neighbouring nodes that one kernel can run. It needs no device, but the weights' formats must be
// final.
void fuse(Program& program);

// Hides mHC's post from fuse(), for a benchmark of what that one rule gains.
void keep_mhc_apart(Program& program);

}  // namespace nybble
