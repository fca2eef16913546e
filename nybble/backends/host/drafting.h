// These only move integers and bytes, so the reference and the CPU do the same.
#pragma once

#include "nybble/ops/drafting.h"

namespace nybble::host {

void accept(const AcceptOp::Arguments& arguments);
void gather(const GatherOp::Arguments& arguments);

}  // namespace nybble::host
