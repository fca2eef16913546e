#include "nybble/engine/engine.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>

#include "python/bindings/bindings.h"

namespace nybble::python {
namespace {

using namespace nb::literals;
using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

void construct_model(Model* self, const std::filesystem::path& location, bool generate_weights,
                     const OptionalText& quantize, const OptionalText& quantize_head) {
  ModelOptions options = to_model_options(quantize, quantize_head);
  options.generate_weights = generate_weights;
  new (self) Model(open_model(location.string(), options));
}

void bind_model(nb::module_& module) {
  module.def("built_in_models", built_in_models);
  nb::class_<Model>(module, "Model")
      .def("__init__", construct_model, "location"_a, nb::kw_only(), "generate_weights"_a = false,
           "quantize"_a = nb::none(), "quantize_head"_a = nb::none(), ReleaseGil())
      .def_prop_ro("architecture", [](const Model& model) { return to_text(model.architecture); })
      .def_ro("vocabulary", &Model::vocabulary)
      .def_ro("max_positions", &Model::max_positions)
      .def_ro("end_tokens", &Model::end_tokens)
      .def_ro("checkpoint_bytes", &Model::checkpoint_bytes)
      .def_prop_ro("warnings", [](const Model& model) { return to_texts(model.warnings); });
}

void construct_options(EngineOptions* self, const OptionalText& device, const OptionalText& kv_cache_dtype,
                       const OptionalText& activations, std::optional<bool> fuse,
                       std::optional<Integer> max_model_len, std::optional<Integer> max_num_batched_tokens,
                       std::optional<Integer> max_num_seqs, std::optional<double> gpu_memory_utilization,
                       const std::optional<decltype(EngineOptions::kernels)>& kernels) {
  const EngineOptions defaults;
  new (self) EngineOptions{
      .device = device.value_or(defaults.device),
      .kv_cache_dtype = kv_cache_dtype.value_or(defaults.kv_cache_dtype),
      .activations = activations.value_or(defaults.activations),
      .fuse = fuse.value_or(defaults.fuse),
      .max_model_len = unwrap(max_model_len),
      .max_num_batched_tokens = unwrap(max_num_batched_tokens),
      .max_num_seqs = unwrap(max_num_seqs).value_or(defaults.max_num_seqs),
      .gpu_memory_utilization = gpu_memory_utilization.value_or(defaults.gpu_memory_utilization),
      .kernels = kernels.value_or(defaults.kernels)};
}

void bind_options(nb::module_& module) {
  nb::class_<EngineOptions>(module, "EngineOptions")
      .def("__init__", construct_options, nb::kw_only(), "device"_a = nb::none(),
           "kv_cache_dtype"_a = nb::none(), "activations"_a = nb::none(), "fuse"_a = nb::none(),
           "max_model_len"_a = nb::none(), "max_num_batched_tokens"_a = nb::none(),
           "max_num_seqs"_a = nb::none(), "gpu_memory_utilization"_a = nb::none(), "kernels"_a = nb::none());
}

void bind_event(nb::module_& module) {
  nb::class_<TokenEvent>(module, "TokenEvent")
      .def_ro("request", &TokenEvent::request)
      .def_ro("token", &TokenEvent::token)
      .def_prop_ro("finish_reason",
                   [](const TokenEvent& event) {
                     return event.finish_reason ? std::optional(name_of(*event.finish_reason)) : std::nullopt;
                   })
      .def_prop_ro("error", &TokenEvent::error);
}

void construct_engine(Engine* self, const Model& model, const EngineOptions& options, nb::handle progress) {
  without_gil([&] { new (self) Engine(model, options, to_progress(progress)); });
}

std::optional<uint64_t> to_seed(nb::handle seed) {
  if (seed.is_none()) return std::nullopt;
  const uint64_t bits = PyLong_AsUnsignedLongLongMask(seed.ptr());
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return bits;
}

RequestId add_request(Engine& engine, const std::vector<Integer>& token_ids,
                      std::optional<Integer> max_tokens, double temperature, Integer top_k, double top_p,
                      nb::handle seed, const std::vector<Integer>& stop_token_ids, bool ignore_eos) {
  const SamplingParameters parameters{unwrap(max_tokens),     temperature, top_k.value, top_p, to_seed(seed),
                                      unwrap(stop_token_ids), ignore_eos};
  return without_gil([&] { return engine.add_request(unwrap(token_ids), parameters); });
}

void check_settings(std::optional<Integer> max_tokens, double temperature, Integer top_k, double top_p) {
  check_sampling({unwrap(max_tokens), temperature, top_k.value, top_p});
}

nb::ndarray<nb::numpy, float, nb::ndim<2>> logits(Engine& engine, const std::vector<Integer>& token_ids) {
  const Progress progress = to_progress(nb::none());
  auto values = std::make_unique<std::vector<float>>(
      without_gil([&] { return engine.logits(unwrap(token_ids), progress); }));
  const nb::capsule owner(values.get(),
                          [](void* vector) noexcept { delete static_cast<std::vector<float>*>(vector); });
  const auto vocabulary = static_cast<size_t>(engine.decoder().vocabulary());
  return {values.release()->data(), {token_ids.size(), vocabulary}, owner};
}

}  // namespace

ModelOptions to_model_options(const OptionalText& quantize, const OptionalText& quantize_head) {
  ModelOptions options;
  if (quantize) options.quantize = parse_quantized_format(*quantize, "quantize");
  if (quantize_head) options.quantize_head = parse_quantized_format(*quantize_head, "quantize_head");
  return options;
}

// Every call that takes the engine's lock lets go of the GIL first, because the lock's holder may need it.
void bind_engine(nb::module_& module) {
  bind_model(module);
  bind_options(module);
  bind_event(module);
  const SamplingParameters defaults;
  module.def("check_sampling", check_settings, nb::kw_only(), "max_tokens"_a = nb::none(),
             "temperature"_a = defaults.temperature, "top_k"_a = defaults.top_k, "top_p"_a = defaults.top_p);
  nb::class_<Engine>(module, "Engine")
      .def("__init__", construct_engine, "model"_a, "options"_a, "progress"_a = nb::none())
      .def_prop_ro("device", [](const Engine& engine) { return to_dict(engine.device().description()); })
      .def_prop_ro("max_model_len", &Engine::max_model_len)
      .def_prop_ro("weight_bytes", [](const Engine& engine) { return engine.decoder().plan().weight_bytes; })
      .def_prop_ro("warnings", [](const Engine& engine) { return to_texts(engine.warnings()); })
      .def("add_request", add_request, "token_ids"_a, nb::kw_only(), "max_tokens"_a = nb::none(),
           "temperature"_a = defaults.temperature, "top_k"_a = defaults.top_k, "top_p"_a = defaults.top_p,
           "seed"_a = nb::none(), "stop_token_ids"_a = nb::tuple(), "ignore_eos"_a = defaults.ignore_eos)
      .def("has_requests", &Engine::has_requests, ReleaseGil())
      .def("step", &Engine::step, ReleaseGil())
      .def("cancel", &Engine::cancel, "request"_a, ReleaseGil())
      .def("logits", logits, "token_ids"_a);
}

}  // namespace nybble::python
