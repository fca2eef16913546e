#include <nanobind/stl/map.h>

#include "nybble/bench/decode.h"
#include "nybble/bench/fusion.h"
#include "nybble/bench/moe.h"
#include "python/bindings/bindings.h"

namespace nybble::python {
namespace {

using namespace nb::literals;

nb::dict to_dict(const bench::MoeShape& shape) {
  nb::dict result;
  result["format"] = shape.format;
  result["hidden"] = shape.hidden;
  result["width"] = shape.width;
  result["experts"] = shape.experts;
  result["top_k"] = shape.top_k;
  result["bias"] = shape.bias;
  result["activation"] = shape.activation;
  return result;
}

bench::MoeShape to_moe_shape(nb::handle shape) {
  return {.format = nb::cast<std::string>(shape["format"]),
          .hidden = nb::cast<Integer>(shape["hidden"]).value,
          .width = nb::cast<Integer>(shape["width"]).value,
          .experts = nb::cast<Integer>(shape["experts"]).value,
          .top_k = nb::cast<Integer>(shape["top_k"]).value,
          .bias = nb::cast<bool>(shape["bias"]),
          .activation = nb::cast<std::string>(shape["activation"])};
}

nb::dict to_dict(const bench::MoeTiming& timing) {
  nb::dict result;
  result["tokens"] = timing.tokens;
  result["kernel"] = timing.kernel;
  result["precision"] = timing.precision;
  result["refusal"] = timing.refusal;
  result["microseconds"] = timing.microseconds;
  result["spread"] = timing.spread;
  result["floor_microseconds"] = timing.floor_microseconds;
  result["experts_touched"] = timing.experts_touched;
  result["relative_error"] = timing.relative_error;
  result["quantizes_activations"] = timing.quantizes_activations;
  result["exact_relative_error"] = timing.exact_relative_error;
  return result;
}

nb::dict to_dict(const bench::RoutingHealth& routing) {
  nb::dict result;
  result["experts_per_step"] = routing.experts_per_step;
  result["uniform_experts_per_step"] = routing.uniform_experts_per_step;
  result["window_tokens"] = routing.window_tokens;
  result["experts_per_window"] = routing.experts_per_window;
  result["uniform_experts_per_window"] = routing.uniform_experts_per_window;
  return result;
}

nb::dict to_dict(const bench::OffloadTiming& timing) {
  nb::dict result;
  result["hit_rate"] = timing.hit_rate;
  result["missed_bytes_per_step"] = timing.missed_bytes_per_step;
  result["link_bytes_per_second"] = timing.link_bytes_per_second;
  result["miss_bytes_per_second"] = timing.miss_bytes_per_second;
  return result;
}

nb::dict to_dict(const bench::DraftingTiming& timing) {
  nb::dict result;
  result["adaptive"] = timing.adaptive;
  result["tokens_per_second"] = timing.tokens_per_second;
  result["step_microseconds"] = timing.step_microseconds;
  result["draft_length"] = timing.draft_length;
  result["acceptance_length"] = timing.acceptance_length;
  return result;
}

Typed<"dict[str, nybble._reports.MoeShape]"> moe_shapes() {
  nb::dict shapes;
  for (const auto& [name, shape] : bench::named_moe_shapes()) shapes[to_text(name)] = to_dict(shape);
  return shapes;
}

Typed<"nybble._reports.MoeBenchmark"> bench_moe(const Typed<"nybble._reports.MoeShape">& shape,
                                                const std::vector<Integer>& tokens, const std::string& device,
                                                const std::vector<std::string>& kernels, double skew,
                                                bool balanced, const std::string& activations,
                                                const ProgressCallback& progress) {
  const bench::MoeOptions options{to_moe_shape(shape), unwrap(tokens), device, kernels, skew,
                                  activations,         balanced};
  const bench::MoeResult measured =
      without_gil([&] { return bench::benchmark_moe(options, to_progress(progress)); });
  nb::list timings;
  for (const bench::MoeTiming& timing : measured.timings) timings.append(to_dict(timing));
  nb::dict result;
  result["device"] = python::to_dict(measured.device);
  result["shape"] = to_dict(options.shape);
  result["skew"] = skew;
  result["balanced"] = balanced;
  result["activations"] = measured.activations;
  result["measured_bytes_per_second"] = measured.limits.bytes_per_second;
  result["measured_flops_per_second"] = measured.limits.flops_per_second;
  result["weight_sets"] = measured.weight_sets;
  result["rotated_bytes"] = measured.rotated_bytes;
  result["timings"] = timings;
  return result;
}

template <class Report>
nb::object to_object(const std::optional<Report>& report) {
  return report ? nb::object(to_dict(*report)) : nb::object(nb::none());
}

Typed<"nybble._reports.RoutingReport | None"> measure_routing(Engine& engine, Integer streams,
                                                              Integer context_tokens, Integer decode_steps) {
  const bench::Streams load{streams.value, context_tokens.value, decode_steps.value, check_signals};
  return to_object(without_gil([&] { return bench::measure_routing(engine, load); }));
}

nb::list to_list(const std::vector<bench::RoleProfile>& profile, const MeasuredLimits& limits) {
  nb::list roles;
  for (const bench::RoleProfile& role : profile) {
    nb::dict entry;
    entry["role"] = to_text(role.role);
    entry["launches"] = role.launches;
    entry["microseconds"] = role.microseconds;
    entry["floor_microseconds"] = 1e6 * static_cast<double>(role.bytes) / limits.bytes_per_second;
    roles.append(entry);
  }
  return roles;
}

nb::dict to_dict(const bench::VerifyStepTiming& timing, const MeasuredLimits& limits) {
  nb::dict result;
  result["draft_tokens"] = timing.draft_tokens;
  result["microseconds"] = timing.microseconds;
  result["profile"] = to_list(timing.profile, limits);
  return result;
}

Typed<"nybble._reports.DecodeBenchmark"> bench_decode(const Model& model, const EngineOptions& engine,
                                                      Integer context_tokens,
                                                      std::optional<Integer> output_tokens, bool profile,
                                                      const std::vector<Integer>& draft_lengths,
                                                      Integer streams, bool mhc_apart,
                                                      std::optional<double> acceptance_length,
                                                      const ProgressCallback& progress) {
  const bench::DecodeOptions options{engine,    context_tokens.value,  unwrap(output_tokens),
                                     profile,   unwrap(draft_lengths), streams.value,
                                     mhc_apart, acceptance_length};
  const bench::DecodeResult measured = without_gil(
      [&] { return bench::benchmark_decode(model, options, to_progress(progress), check_signals); });
  nb::dict result;
  result["device"] = python::to_dict(measured.device);
  result["architecture"] = to_text(measured.architecture);
  result["streams"] = measured.streams;
  result["context_tokens"] = measured.context_tokens;
  result["output_tokens"] = measured.output_tokens;
  result["load_seconds"] = measured.load_seconds;
  result["prefill_tokens_per_second"] = measured.prefill_tokens_per_second;
  result["tokens_per_second"] = measured.tokens_per_second;
  result["step_microseconds"] = measured.step_microseconds;
  result["spread"] = measured.spread;
  result["measured_bytes_per_second"] = measured.limits.bytes_per_second;
  result["bytes_per_token"] = measured.bytes_per_token;
  result["floor_microseconds"] = measured.floor_microseconds;
  result["limit_tokens_per_second"] = measured.limit_tokens_per_second;
  result["weight_bytes"] = measured.weight_bytes;
  result["checkpoint_bytes"] = measured.checkpoint_bytes;
  result["routing"] = to_object(measured.routing);
  result["offload"] = to_object(measured.offload);
  result["warnings"] = to_texts(measured.warnings);
  result["profile"] = to_list(measured.profile, measured.limits);
  nb::list verify_steps;
  for (const bench::VerifyStepTiming& timing : measured.verify_steps)
    verify_steps.append(to_dict(timing, measured.limits));
  result["verify_steps"] = verify_steps;
  nb::list drafting;
  for (const bench::DraftingTiming& timing : measured.drafting) drafting.append(to_dict(timing));
  result["drafting"] = drafting;
  return result;
}

nb::dict to_dict(const bench::VariantTiming& timing) {
  nb::dict result;
  result["kernels"] = timing.kernels;
  result["microseconds"] = timing.microseconds;
  result["spread"] = timing.spread;
  result["relative_error"] = timing.relative_error;
  return result;
}

nb::dict to_dict(const bench::FusionResult& measured) {
  nb::list timings;
  for (const bench::FusionTiming& timing : measured.timings) {
    nb::dict row;
    row["tokens"] = timing.tokens;
    row["bytes"] = timing.bytes;
    row["floor_microseconds"] = timing.floor_microseconds;
    row["fused"] = to_dict(timing.fused);
    row["unfused"] = to_dict(timing.unfused);
    timings.append(row);
  }
  nb::dict result;
  result["device"] = python::to_dict(measured.device);
  result["measured_bytes_per_second"] = measured.limits.copy_bytes_per_second;
  result["timings"] = timings;
  return result;
}

Typed<"nybble._reports.FusionBenchmark"> bench_mhc(const bench::FusionOptions& options,
                                                   const ProgressCallback& progress) {
  return to_dict(without_gil([&] { return bench::benchmark_mhc(options, to_progress(progress)); }));
}

Typed<"nybble._reports.FusionBenchmark"> bench_quantize(const bench::FusionOptions& options, int64_t experts,
                                                        const ProgressCallback& progress) {
  return to_dict(
      without_gil([&] { return bench::benchmark_quantize(options, experts, to_progress(progress)); }));
}

}  // namespace

void bind_benchmarks(nb::module_& module) {
  module.def("moe_shapes", moe_shapes, "The MoE layers of well-known models, by name.");
  module.def("bench_moe", bench_moe, "shape"_a, "tokens"_a, nb::kw_only(), "device"_a = "auto",
             "kernels"_a = nb::tuple(), "skew"_a = 0.0, "balanced"_a = false, "activations"_a = "auto",
             "progress"_a = nb::none(),
             "Times each of `kernels` on the same weights; 'auto', or none, is the planner's choice.\n"
             "`skew` is the exponent of a power law over the experts' popularity.");
  nb::class_<bench::FusionOptions>(module, "FusionOptions")
      .def(nb::init<int64_t, std::vector<int64_t>, std::string, decltype(bench::FusionOptions::kernels)>(),
           "width"_a, "tokens"_a, "device"_a, "kernels"_a);
  module.def("bench_mhc", bench_mhc, "options"_a, "progress"_a = nb::none());
  module.def("bench_quantize", bench_quantize, "options"_a, "experts"_a, "progress"_a = nb::none());
  module.def("measure_routing", measure_routing, "engine"_a, "streams"_a, "context_tokens"_a,
             "decode_steps"_a, "None for a dense model.");
  module.def("bench_decode", bench_decode, "model"_a, "options"_a, nb::kw_only(),
             "context_tokens"_a = bench::DecodeOptions{}.context_tokens, "output_tokens"_a = nb::none(),
             "profile"_a = false, "draft_lengths"_a = nb::tuple(), "streams"_a = 1, "mhc_apart"_a = false,
             "acceptance_length"_a = nb::none(), "progress"_a = nb::none(),
             "Times `output_tokens` steps, and verify steps of `draft_lengths`. `progress` counts bytes.");
}

}  // namespace nybble::python
