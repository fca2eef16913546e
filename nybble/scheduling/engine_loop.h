#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "nybble/scheduling/outbox.h"
#include "nybble/scheduling/scheduler.h"

namespace nybble {

// The thread that drives a scheduler and a runner. Any thread may call it, and only between_steps() and
// stop() wait for a step. If the runner throws, every open request ends in an error and the loop stops for
// good.
class EngineLoop {
 public:
  // Both must outlive the loop, and are its own from now on.
  EngineLoop(Scheduler& scheduler, Runner& runner);
  EngineLoop(const EngineLoop&) = delete;
  EngineLoop& operator=(const EngineLoop&) = delete;
  ~EngineLoop();

  // They form one group, which shares the places in a step equally with other groups.
  std::vector<RequestId> add(std::vector<Request> requests);
  // The request gives no more outputs. An unknown or finished one is ignored.
  void cancel(RequestId request);
  // At most one for each request. Waits up to `timeout` for the first.
  std::vector<RequestOutput> take_outputs(std::chrono::duration<double> timeout);
  // The same for one request, so that readers who share an engine need not know of each other.
  std::optional<RequestOutput> take_output(RequestId request, std::chrono::duration<double> timeout);

  // Calls `work` on the caller's thread while no step is open, so that it may use the scheduler and the
  // runner.
  void between_steps(const std::function<void()>& work);
  // Ends the open requests in errors, and returns once the runner is left alone.
  void stop();
  // The same without waiting. The first reason stands.
  void ask_to_stop(std::string reason);

  [[nodiscard]] int descriptor() const { return outbox_.descriptor(); }
  // As of the last step, with the requests added since counted as waiting.
  [[nodiscard]] EngineStatistics statistics() const;
  // Why the loop has stopped, if it has.
  [[nodiscard]] std::optional<std::string> failure() const;

 private:
  struct Added {
    RequestId id;
    RequestId group;
    Request request;
  };
  struct Orders {
    std::vector<Added> added;
    std::vector<RequestId> cancelled;
    bool pause = false;
  };

  void run();
  std::optional<Orders> wait_for_orders();
  void take_turn(Orders orders);
  void publish(std::vector<RequestOutput> outputs);
  void pause();
  void require_running() const;

  Scheduler* scheduler_;
  Runner* runner_;

  mutable std::mutex mutex_;  // guards the members below, and is never held over a step
  std::condition_variable for_loop_;
  std::condition_variable for_callers_;
  RequestId next_id_ = 0;
  Orders orders_;
  Outbox outbox_;
  EngineStatistics statistics_;
  // Callers of between_steps() are served in turn, with a step between any two.
  int64_t pauses_asked_ = 0;
  int64_t pauses_begun_ = 0;
  bool is_paused_ = false;
  std::optional<std::string> reason_to_stop_;
  std::optional<std::string> failure_;

  std::thread thread_;  // last, because it starts at once
};

}  // namespace nybble
