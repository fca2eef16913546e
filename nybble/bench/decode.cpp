#include "nybble/bench/decode.h"

#include <algorithm>
#include <chrono>

#include "nybble/bench/routing.h"
#include "nybble/bench/statistics.h"
#include "nybble/engine/engine.h"

namespace nybble::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kRoutingSteps = 32;
constexpr int64_t kWindowTokens = 8;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// One request with a random prompt, the same every time. It samples at temperature 1, because greedy decoding
// of generated weights soon repeats one token.
class Stream {
 public:
  Stream(Engine& engine, int64_t context_tokens, int64_t decode_steps,
         const std::function<void()>& between_steps)
      : engine_(engine), between_steps_(between_steps) {
    std::vector<int64_t> prompt(context_tokens);
    for (int64_t index = 0; index < context_tokens; ++index) {
      prompt[index] = static_cast<int64_t>(random_bits(0, index) % engine.decoder().vocabulary());
    }
    engine.add_request(prompt, {.max_tokens = decode_steps + 1, .seed = 0, .ignore_eos = true});
  }

  // The first call reads the prompt.
  double seconds_to_next_token() {
    double seconds = 0;
    std::vector<TokenEvent> events;
    while (events.empty()) {
      if (between_steps_) between_steps_();
      const Clock::time_point start = Clock::now();
      events = engine_.step();
      seconds += seconds_since(start);
    }
    if (const auto error = events.front().error()) fail(*error);
    return seconds;
  }

 private:
  Engine& engine_;
  const std::function<void()>& between_steps_;
};

struct LayerRouting {
  MoeOp op;
  std::vector<float> logits = {};  // [steps, experts]
};

// Mean distinct experts over every layer and every run of `window` steps, and the same under uniform routing.
std::pair<double, double> experts_per_window(const std::vector<LayerRouting>& layers, int64_t window) {
  double touched = 0;
  double uniform = 0;
  double windows = 0;
  for (const LayerRouting& layer : layers) {
    const int64_t experts = layer.op.experts();
    for (int64_t first = 0; (first + window) * experts <= std::ssize(layer.logits); ++first, ++windows) {
      const auto logits = std::span(layer.logits).subspan(first * experts, window * experts);
      touched += static_cast<double>(std::ranges::count(touched_experts(layer.op, logits), true));
      uniform += layer.op.expected_experts(window);
    }
  }
  return {touched / windows, uniform / windows};
}

// Takes `steps` decode steps of a stream whose prompt has been read, downloading every router's logits.
RoutingHealth watch_routing(Engine& engine, Stream& stream, int64_t steps) {
  std::vector<LayerRouting> layers;
  size_t next_layer = 0;
  engine.observe_routing([&](const MoeOp& op, const MatrixView& logits) {
    if (next_layer == layers.size()) layers.push_back({op});
    std::vector<float>& history = layers[next_layer++].logits;
    history.resize(history.size() + op.experts());
    engine.device().download(&history[history.size() - op.experts()], logits.data,
                             op.experts() * size_of(logits.dtype));
  });
  for (int64_t step = 0; step < steps; ++step) {
    next_layer = 0;
    stream.seconds_to_next_token();
  }
  engine.observe_routing({});

  RoutingHealth health{.window_tokens = std::min(kWindowTokens, steps)};
  std::tie(health.experts_per_step, health.uniform_experts_per_step) = experts_per_window(layers, 1);
  std::tie(health.experts_per_window, health.uniform_experts_per_window) =
      experts_per_window(layers, health.window_tokens);
  return health;
}

// Also warms the device for the timed pass, which draws the same tokens.
void untimed_pass(Engine& engine, DecodeResult& result, const std::function<void()>& between_steps) {
  const int64_t steps = engine.decoder().has_experts() ? std::min(kRoutingSteps, result.output_tokens) : 0;
  Stream stream(engine, result.context_tokens, steps, between_steps);
  stream.seconds_to_next_token();
  if (steps > 0) result.routing = watch_routing(engine, stream, steps);
}

void timed_pass(Engine& engine, DecodeResult& result, const std::function<void()>& between_steps) {
  Stream stream(engine, result.context_tokens, result.output_tokens, between_steps);
  result.prefill_tokens_per_second =
      static_cast<double>(result.context_tokens) / stream.seconds_to_next_token();
  std::vector<double> steps(result.output_tokens);
  for (double& microseconds : steps) microseconds = 1e6 * stream.seconds_to_next_token();
  result.step_microseconds = quantile(steps, 0.5);
  result.tokens_per_second = 1e6 / result.step_microseconds;
  result.spread = (quantile(steps, 0.9) - quantile(steps, 0.1)) / result.step_microseconds;
}

void measure_floor(Engine& engine, DecodeResult& result) {
  const Decoder& decoder = engine.decoder();
  const int64_t middle_context = result.context_tokens + 1 + result.output_tokens / 2;
  result.limits = engine.device().measure_limits();
  result.weight_bytes = decoder.plan().weight_bytes;
  result.bytes_per_token = decoder.plan().bytes_per_decoded_token + decoder.kv_bytes_read(middle_context);
  result.limit_tokens_per_second =
      result.limits.bytes_per_second / static_cast<double>(result.bytes_per_token);
  result.floor_microseconds = 1e6 / result.limit_tokens_per_second;
}

}  // namespace

DecodeResult benchmark_decode(Model model, const DecodeOptions& options, const Progress& progress,
                              const std::function<void()>& between_steps) {
  DecodeResult result{.device = open_device(options.engine.device)->description(),
                      .architecture = model.architecture,
                      .context_tokens = options.context_tokens,
                      .checkpoint_bytes = model.checkpoint_bytes};
  result.output_tokens = options.output_tokens.value_or(result.device.backend == Backend::kCuda ? 256 : 16);
  check_options(options.engine, model.max_positions);
  const int64_t limit = options.engine.max_model_len.value_or(model.max_positions);
  require(result.context_tokens >= 1, "context_tokens must be at least 1, not ", result.context_tokens);
  require(result.output_tokens >= 1, "output_tokens must be at least 1, not ", result.output_tokens);
  require(result.output_tokens < limit - result.context_tokens, result.context_tokens,
          " tokens of context and ", result.output_tokens, " of output must together be fewer than ",
          "max_model_len, ", limit);

  EngineOptions engine_options = options.engine;
  if (!engine_options.max_model_len) {
    engine_options.max_model_len = result.context_tokens + result.output_tokens + 1;
  }
  const Clock::time_point start = Clock::now();
  Engine engine(std::move(model), engine_options, progress);
  result.load_seconds = seconds_since(start);
  result.warnings = engine.warnings();

  untimed_pass(engine, result, between_steps);
  timed_pass(engine, result, between_steps);
  measure_floor(engine, result);
  return result;
}

}  // namespace nybble::bench
