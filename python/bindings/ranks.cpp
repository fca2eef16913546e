#include "python/bindings/ranks.h"

#include "nybble/backends/backends.h"
#include "nybble/engine/rank.h"

namespace nybble::python {
namespace {

using namespace nb::literals;

void construct_group(SharedGroup* self, int rank, int ranks, std::vector<int> sockets,
                     std::string nccl_library) {
  new (self) SharedGroup{std::make_shared<Group>(rank, ranks, std::move(sockets), std::move(nccl_library))};
}

// The rank is never destroyed: its process is about to end, and its GPU may be waiting for another's.
void follow(const Model& model, const EngineOptions& options, const SharedGroup& shared) {
  std::make_unique<Rank>(open_device(options.device), Model(model), options, *shared.group)
      .release()
      ->runner()
      .follow();
}

}  // namespace

void bind_ranks(nb::module_& module) {
  nb::class_<SharedGroup>(module, "Group", "The processes that share a model, as one of them sees it.")
      .def("__init__", construct_group, "rank"_a, "ranks"_a, "sockets"_a, "nccl_library"_a,
           "Takes the sockets over: the leader's to ranks 1, 2 ..., or a follower's one.")
      .def(
          "end", [](const SharedGroup& shared, std::string reason) { shared.group->end(std::move(reason)); },
          "reason"_a, WithoutGil(), "Fails the engine, or its start. The first reason stands.");
  module.def("follow", follow, "model"_a, "options"_a, "group"_a, WithoutGil(),
             "Loads a follower's share, and runs the leader's steps. It raises when the group ends.");
  module.def("choose_gpus", choose_gpus, "count"_a, WithoutGil(),
             "The ordinals of so many GPUs, of which the first is this thread's.");
  module.def("use_gpu", use_gpu, "ordinal"_a, WithoutGil(), "For what this thread opens from now on.");
}

}  // namespace nybble::python
