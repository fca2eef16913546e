// Linked in place of gpu_communicator.cpp when there is no nvcc.
#include "nybble/core/error.h"
#include "nybble/parallel/communicator.h"

namespace nybble {
namespace {

[[noreturn]] void refuse() { fail("CUDA is not compiled in"); }

}  // namespace

std::unique_ptr<Communicator> connect_gpus(Device& /*device*/, Group& /*group*/) { refuse(); }
std::vector<int> choose_gpus(int /*count*/) { refuse(); }
void use_gpu(int /*ordinal*/) { refuse(); }

}  // namespace nybble
