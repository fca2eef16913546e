#include "nybble/engine/engine.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>

#include "nybble/core/random.h"
#include "python/bindings/bindings.h"
#include "python/bindings/ranks.h"

namespace nybble::python {
namespace {

using namespace nb::literals;

void construct_model(Model* self, const std::filesystem::path& location, bool generate_weights, int64_t rank,
                     const nb::kwargs& given) {
  ModelOptions options = to_model_options(given);
  options.generate_weights = generate_weights;
  options.rank = rank;
  without_gil([&] { new (self) Model(open_model(location.string(), options)); });
}

void bind_model(nb::module_& module) {
  module.def("built_in_models", built_in_models,
             "Names that `Model` accepts in place of a folder when `generate_weights` is true.");
  nb::class_<Model>(module, "Model",
                    "A checkpoint whose names and shapes are checked. No weights have been read yet.")
      .def("__init__", construct_model, "location"_a, nb::kw_only(), "generate_weights"_a = false,
           "rank"_a = 0, "options"_a,
           nb::sig("def __init__(self, location: str | os.PathLike[str], *, "
                   "generate_weights: bool = False, rank: int = 0, **options: object) -> None"),
           "`options` are the table's model options. It is of one rank's share.")
      .def_prop_ro("ranks", [](const Model& model) { return model.shard.ranks; })
      .def_prop_ro("architecture", [](const Model& model) { return to_text(model.architecture); })
      .def_ro("vocabulary", &Model::vocabulary)
      .def_ro("max_positions", &Model::max_positions)
      .def_ro("end_tokens", &Model::end_tokens, "From config.json and generation_config.json.")
      .def_ro("checkpoint_bytes", &Model::checkpoint_bytes)
      .def_prop_ro("warnings", [](const Model& model) { return to_texts(model.warnings); });
}

void construct_engine(Engine* self, const Model& model, const EngineOptions& options,
                      const ProgressCallback& progress, const std::optional<SharedGroup>& group) {
  require(model.shard.ranks == (group ? group->group->ranks() : 1), "a model for ", model.shard.ranks,
          " ranks needs a group of as many");
  without_gil(
      [&] { new (self) Engine(model, options, to_progress(progress), group ? group->group : nullptr); });
}

// The parameters are borrowed: thousands of prompts may share one object with long lists.
std::vector<RequestId> add_requests(
    const Engine& engine,
    const std::vector<std::pair<std::vector<Integer>, const SamplingParameters*>>& prompts,
    const nb::bytes& cache_scope, std::optional<uint64_t> seed) {
  const std::string scope(cache_scope.c_str(), cache_scope.size());
  const auto make_requests = [&] {
    std::vector<Request> requests;
    for (const auto& [token_ids, parameters] : prompts) {
      requests.push_back(engine.rules().make_request(unwrap(token_ids), *parameters));
      requests.back().cache_scope = scope;
      if (seed && !parameters->seed) requests.back().sampling.seed = random_bits(*seed, std::ssize(requests));
    }
    return requests;
  };
  // Taking the GIL back from a busy thread costs more than one prompt does.
  return engine.loop().add(prompts.size() > 1 ? without_gil(make_requests) : make_requests());
}

std::vector<RequestOutput> take_outputs(const Engine& engine, double timeout) {
  return engine.loop().take_outputs(std::chrono::duration<double>(timeout));
}

std::optional<RequestOutput> take_output(const Engine& engine, RequestId request, double timeout) {
  return engine.loop().take_output(request, std::chrono::duration<double>(timeout));
}

Typed<"nybble._reports.EngineStatistics"> statistics(const Engine& engine) {
  const EngineStatistics statistics = engine.loop().statistics();
  nb::dict result;
  result["running"] = statistics.running;
  result["waiting"] = statistics.waiting;
  result["kv_pages"] = statistics.kv_pages;
  result["kv_pages_in_use"] = statistics.kv_pages_in_use;
  result["state_usage"] = statistics.state_usage;
  result["steps"] = statistics.steps;
  result["prompt_tokens"] = statistics.prompt_tokens;
  result["cached_prompt_tokens"] = statistics.cached_prompt_tokens;
  result["output_tokens"] = statistics.output_tokens;
  result["preemptions"] = statistics.preemptions;
  result["drafts"] = statistics.drafts;
  result["draft_tokens"] = statistics.draft_tokens;
  result["accepted_tokens"] = statistics.accepted_tokens;
  return result;
}

template <class... Sizes>
nb::ndarray<nb::numpy, float, nb::ndim<sizeof...(Sizes)>> to_array(std::vector<float> given, Sizes... shape) {
  auto values = std::make_unique<std::vector<float>>(std::move(given));
  const nb::capsule owner(values.get(),
                          [](void* vector) noexcept { delete static_cast<std::vector<float>*>(vector); });
  return {values.release()->data(), {shape...}, owner};
}

nb::ndarray<nb::numpy, float, nb::ndim<2>> logits(Engine& engine, const std::vector<Integer>& token_ids) {
  const Progress progress = to_progress(nb::none());
  return to_array(without_gil([&] { return engine.logits(unwrap(token_ids), progress); }), token_ids.size(),
                  static_cast<size_t>(engine.executor().vocabulary()));
}

Typed<"list[nybble._reports.DraftRecord]"> take_drafts(Engine& engine) {
  nb::list records;
  for (DraftRecord& record : without_gil([&] { return engine.take_drafts(); })) {
    const size_t vocabulary = record.logits.size();
    nb::dict entry;
    entry["seed"] = record.seed;
    entry["position"] = record.position;
    entry["place"] = record.place;
    entry["token"] = record.token;
    entry["logits"] = to_array(std::move(record.logits), vocabulary);
    records.append(entry);
  }
  return records;
}

}  // namespace

// Every call that can wait for the engine's thread lets go of the GIL, which a paused caller may need.
void bind_engine(nb::module_& module) {
  bind_model(module);
  bind_requests(module);
  bind_ranks(module);
  nb::class_<Engine>(module, "Engine",
                     "A loaded model with a thread that runs its requests. Any thread may call it.")
      .def("__init__", construct_engine, "model"_a, "options"_a, "progress"_a = nb::none(),
           "group"_a = nb::none(), "Checks memory, then loads the weights. `progress` counts bytes.")
      .def_prop_ro("device", [](const Engine& engine) { return to_dict(engine.device().description()); })
      .def_prop_ro("max_model_len", &Engine::max_model_len,
                   "The most tokens of one request, prompt and output together.")
      .def_prop_ro("weight_bytes", [](const Engine& engine) { return engine.executor().plan().weight_bytes; })
      .def_prop_ro(
          "warnings", [](const Engine& engine) { return to_texts(engine.warnings()); },
          "The engine's own, such as a reduced max_model_len. The model has its own list.")
      .def_prop_ro(
          "failure", [](const Engine& engine) { return to_optional_text(engine.loop().failure()); },
          "Set for good once the device has failed. Open requests then end in errors.")
      .def("warm_up", &Engine::warm_up, WithoutGil(),
           "Captures every graph and loads the kernels now, instead of on first use.")
      .def("add_requests", add_requests, "requests"_a, "cache_scope"_a = nb::bytes(""), "seed"_a = nb::none(),
           "Queues all the prompts and returns their ids, or raises and queues none. It never waits.\n\n"
           "They share cached pages only with requests of the same `cache_scope`, and together get the\n"
           "same share of a step's places as any other call's. With `seed`, those that have none of\n"
           "their own each get one that follows from it.")
      .def("cancel", &Engine::cancel, "request"_a,
           "The request gives no more outputs. An unknown or finished id is ignored.")
      .def("take_outputs", take_outputs, "timeout"_a = 0.0, WithoutGil(),
           "At most one for each request, whoever added it. Waits up to `timeout` seconds for the first.")
      .def("take_output", take_output, "request"_a, "timeout"_a, WithoutGil(), "The same for one request.")
      .def(
          "fileno", [](const Engine& engine) { return engine.loop().descriptor(); },
          "A descriptor that is readable while there are outputs to take. Do not read or close it.")
      .def("statistics", statistics, "As of the last step, with the requests added since counted as waiting.")
      .def(
          "expert_traffic",
          [](Engine& engine) {
            const ExpertTraffic traffic = engine.expert_traffic();
            return std::pair(traffic.uses, traffic.misses);
          },
          WithoutGil(),
          "How often steps have used an offloaded expert, and how often it was not in the cache.")
      .def("reset_prefix_cache", &Engine::reset_prefix_cache, WithoutGil())
      .def("stop", &Engine::stop, WithoutGil(), "Ends the engine's thread, as a failure would.")
      .def("plan", [](const Engine& engine) { return to_dict(engine.plan()); })
      .def("record_drafts", &Engine::record_drafts, "is_on"_a, WithoutGil(),
           "Keeps each token that the model's drafter makes from now on, with its logits. That is slow.")
      .def("take_drafts", take_drafts, "Those that were recorded since the last call, in order.")
      .def("logits", logits, "token_ids"_a,
           "[tokens, vocabulary]. With max_num_batched_tokens=1 it takes the path that decoding takes.");
}

}  // namespace nybble::python
