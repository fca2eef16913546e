#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "nybble/engine/memory_budget.h"
#include "nybble/engine/scheduler.h"
#include "nybble/engine/step_runner.h"

namespace nybble {

// A loaded model that turns token ids into token ids, for several requests at once. Any thread may call it,
// and calls take turns. It stays usable after a call throws.
class Engine {
 public:
  // Checks the options and the memory, and only then reads weights. `progress` counts their bytes.
  Engine(Model model, const EngineOptions& options, const Progress& progress = {});

  RequestId add_request(std::span<const int64_t> token_ids, const SamplingParameters& parameters);
  // The request gets no more events. An unknown or finished one is ignored.
  void cancel(RequestId request);
  [[nodiscard]] bool has_requests() const;
  // Runs one batch. A request has at most one event, and none while its prompt is still being read.
  std::vector<TokenEvent> step();

  // Row-major [tokens, vocabulary], computed max_num_batched_tokens at a time. `progress` counts tokens, and
  // must not call the engine.
  std::vector<float> logits(std::span<const int64_t> token_ids, const Progress& progress = {});

  // For measurements: until it is replaced by an empty one, `observer` sees every router's logits.
  void observe_routing(RoutingObserver observer);

  // Using the device is not covered by the engine's lock.
  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] const Decoder& decoder() const { return decoder_; }
  [[nodiscard]] int64_t max_model_len() const { return budget_.max_model_len; }
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  std::unique_ptr<Device> device_;  // first, because its memory must be freed before it is
  DeviceDescription description_;   // with any kernels that failed their check
  StepLimits limits_;
  int64_t max_positions_;
  RequestRules rules_;
  Decoder decoder_;
  MemoryBudget budget_;
  PagePool pool_;
  Scheduler scheduler_;
  StepRunner runner_;
  std::vector<std::string> warnings_;
  mutable std::mutex mutex_;
};

}  // namespace nybble
