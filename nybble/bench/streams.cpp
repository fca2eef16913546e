#include "nybble/bench/streams.h"

#include <algorithm>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "nybble/backends/host/routing.h"
#include "nybble/core/random.h"

namespace nybble::bench {
namespace {

constexpr int64_t kMostRoutingSteps = 32;
constexpr int64_t kWindowSteps = 8;

// At temperature 1, because greedy decoding of generated weights soon repeats one token.
std::vector<Prompt> random_prompts(const Streams& streams, int64_t vocabulary) {
  std::vector<Prompt> prompts(streams.count);
  for (uint64_t seed = streams.first_seed; Prompt & prompt : prompts) {
    prompt.parameters = {.max_tokens = streams.decode_steps + 1, .seed = seed, .ignore_eos = true};
    for (int64_t index = 0; index < streams.context_tokens; ++index) {
      prompt.token_ids.push_back(static_cast<int64_t>(random_bits(seed, index) % vocabulary));
    }
    ++seed;
  }
  return prompts;
}

// By a layer's operation and weights, each step's [streams, top_k] experts.
using RoutingHistory = std::map<std::pair<const MoeOp*, const std::byte*>, std::vector<std::vector<int32_t>>>;

// Mean distinct experts over every layer and every run of `window` steps, and the same under uniform routing.
std::pair<double, double> experts_per_window(const RoutingHistory& history, int64_t window) {
  double touched = 0;
  double uniform = 0;
  double windows = 0;
  for (const auto& [layer, steps] : history) {
    const MoeOp* op = layer.first;
    for (auto step = steps.begin(); steps.end() - step >= window; ++windows) {
      const int64_t tokens = window * std::ssize(*step) / op->top_k;
      std::set<int32_t> experts;
      for (const auto end = step + window; step != end; ++step) experts.insert(step->begin(), step->end());
      touched += static_cast<double>(experts.size());
      uniform += op->expected_experts(tokens) - (op->shared_expert ? 1 : 0);
    }
  }
  return {touched / windows, uniform / windows};
}

template <class Element>
std::vector<Element> download(Device& device, const Element* source, int64_t count) {
  std::vector<Element> values(count);
  device.download(values.data(), source, count * int64_t{sizeof(Element)});
  return values;
}

// [tokens, top_k]
std::vector<int32_t> download_choices(Device& device, const MoeOp& op, const RouterInput& router) {
  const MatrixView& logits = router.values;
  std::vector<int32_t> experts;
  if (op.routes_by_token) {
    const TokenRouting& hashed = router.by_token;
    for (int32_t id : download(device, hashed.token_ids, logits.rows)) {
      if (id < 0) id = std::max(0, download(device, hashed.draws + ~id, 1).front());
      std::ranges::copy(download(device, hashed.table + int64_t{id} * op.top_k, op.top_k),
                        std::back_inserter(experts));
    }
    return experts;
  }
  const std::vector<float> values =
      download(device, logits.row<float>(0), (logits.rows - 1) * logits.row_stride + logits.columns);
  const std::vector<float> bias = router.selection_bias != nullptr
                                      ? download(device, router.selection_bias, logits.columns)
                                      : std::vector<float>();
  std::vector<host::ExpertChoice> choices(op.top_k);
  for (int64_t token = 0; token < logits.rows; ++token) {
    host::route_token(op, &values[token * logits.row_stride], choices.data(),
                      bias.empty() ? nullptr : bias.data());
    std::ranges::transform(choices, std::back_inserter(experts), &host::ExpertChoice::expert);
  }
  return experts;
}

}  // namespace

void run_streams(Engine& engine, const Streams& streams, const StepObservers& observers) {
  engine.observe(observers);
  size_t unfinished = engine.add_requests(random_prompts(streams, engine.executor().vocabulary())).size();
  try {
    while (unfinished > 0) {
      // Asleep and not waiting for each token, which would take a processor from the CPU's kernels.
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      if (streams.while_waiting) streams.while_waiting();
      for (const RequestOutput& output : engine.loop().take_outputs({})) {
        if (output.error) fail(*output.error);
        if (output.finish_reason) --unfinished;
      }
    }
  } catch (...) {
    engine.loop().stop();  // before what the observers refer to is gone
    throw;
  }
  engine.observe({});
}

std::optional<RoutingHealth> measure_routing(Engine& engine, const Streams& streams) {
  if (std::ranges::count(engine.executor().plan().operations, "experts", &RolePlan::role) == 0)
    return std::nullopt;
  RoutingHistory history;
  // An offloaded layer's own launch describes the cache, and the fetch before it the layer.
  std::optional<RoutingHistory::key_type> fetched;
  const auto record = [&](const std::any& any_op, const std::any& any_arguments) {
    if (const auto* fetch = std::any_cast<const FetchExpertsOp*>(&any_op))
      fetched = {&(*fetch)->layer, std::any_cast<const FetchExpertsOp::Arguments*>(any_arguments)->records};
    if (any_op.type() != typeid(const MoeOp*)) return;
    const auto* op = std::any_cast<const MoeOp*>(any_op);
    const auto* arguments = std::any_cast<const MoeOp::Arguments*>(any_arguments);
    const auto layer = std::exchange(fetched, {}).value_or(std::pair{op, arguments->down.data});
    if (arguments->tokens() != streams.count) return;
    auto& steps = history[layer];
    steps.push_back(download_choices(engine.device(), *op, arguments->router));
    if (std::ssize(steps) > std::min(streams.decode_steps, kMostRoutingSteps)) steps.erase(steps.begin());
  };
  run_streams(engine, streams, {.launch = record});
  require(!history.empty(), "the ", streams.count, " streams never decoded all together");

  const int64_t window = std::min(kWindowSteps, std::ssize(history.begin()->second));
  RoutingHealth health{.window_tokens = window * streams.count};
  std::tie(health.experts_per_step, health.uniform_experts_per_step) = experts_per_window(history, 1);
  std::tie(health.experts_per_window, health.uniform_experts_per_window) =
      experts_per_window(history, window);
  for (const auto& layer : history) {
    const MoeOp* op = layer.first.first;
    const double held = static_cast<double>(op->routed_experts()) / static_cast<double>(op->router_experts());
    health.expert_bytes_per_step += (held * health.experts_per_step + (op->shared_expert ? 1 : 0)) *
                                    static_cast<double>(op->bytes_per_expert());
  }
  return health;
}

}  // namespace nybble::bench
