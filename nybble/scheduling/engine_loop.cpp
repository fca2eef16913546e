#include "nybble/scheduling/engine_loop.h"

#include <utility>

#include "nybble/core/error.h"

namespace nybble {

EngineLoop::EngineLoop(Scheduler& scheduler, Runner& runner)
    : scheduler_(&scheduler),
      runner_(&runner),
      statistics_(scheduler.statistics()),
      thread_([this] { run(); }) {}

EngineLoop::~EngineLoop() {
  stop();
  thread_.join();
}

std::vector<RequestId> EngineLoop::add(std::vector<Request> requests) {
  const std::lock_guard lock(mutex_);
  require_running();
  std::vector<RequestId> ids;
  for (Request& request : requests) {
    ids.push_back(next_id_++);
    outbox_.open(ids.back());
    orders_.added.push_back({ids.back(), ids.front(), std::move(request)});
  }
  statistics_.waiting += std::ssize(ids);
  for_loop_.notify_one();
  return ids;
}

void EngineLoop::cancel(RequestId request) {
  const std::lock_guard lock(mutex_);
  outbox_.close(request);
  if (failure_ || request >= next_id_) return;
  orders_.cancelled.push_back(request);
  for_loop_.notify_one();
}

std::vector<RequestOutput> EngineLoop::take_outputs(std::chrono::duration<double> timeout) {
  std::unique_lock lock(mutex_);
  if (timeout.count() > 0) for_callers_.wait_for(lock, timeout, [&] { return !outbox_.empty(); });
  return outbox_.take();
}

std::optional<RequestOutput> EngineLoop::take_output(RequestId request,
                                                     std::chrono::duration<double> timeout) {
  std::unique_lock lock(mutex_);
  for_callers_.wait_for(lock, timeout, [&] { return outbox_.has(request); });
  return outbox_.take(request);
}

void EngineLoop::between_steps(const std::function<void()>& work) {
  std::unique_lock lock(mutex_);
  const int64_t ticket = ++pauses_asked_;
  for_loop_.notify_one();
  for_callers_.wait(lock, [&] { return pauses_begun_ == ticket || failure_; });
  require_running();
  lock.unlock();

  std::exception_ptr error;
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  is_paused_ = false;
  for_loop_.notify_one();
  if (error) std::rethrow_exception(error);
}

void EngineLoop::stop() {
  ask_to_stop("it was shut down");
  std::unique_lock lock(mutex_);
  for_callers_.wait(lock, [&] { return failure_.has_value(); });
}

void EngineLoop::ask_to_stop(std::string reason) {
  const std::lock_guard lock(mutex_);
  if (!reason_to_stop_) reason_to_stop_ = std::move(reason);
  for_loop_.notify_one();
}

EngineStatistics EngineLoop::statistics() const {
  const std::lock_guard lock(mutex_);
  return statistics_;
}

std::optional<std::string> EngineLoop::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void EngineLoop::run() {
  std::string reason;
  try {
    while (std::optional<Orders> orders = wait_for_orders()) take_turn(*std::move(orders));
  } catch (const std::exception& error) {
    reason = error.what();
  }
  scheduler_->clear();
  const std::lock_guard lock(mutex_);
  if (reason.empty()) reason = reason_to_stop_.value_or("");
  orders_ = {};
  statistics_ = scheduler_->statistics();
  outbox_.fail_all(concat("the engine has stopped: ", reason));
  failure_ = std::move(reason);
  for_callers_.notify_all();
}

std::optional<EngineLoop::Orders> EngineLoop::wait_for_orders() {
  std::unique_lock lock(mutex_);
  for_loop_.wait(lock, [&] {
    return reason_to_stop_ || !scheduler_->is_idle() || !orders_.added.empty() ||
           !orders_.cancelled.empty() || pauses_asked_ > pauses_begun_;
  });
  if (reason_to_stop_) return std::nullopt;
  orders_.pause = pauses_asked_ > pauses_begun_;
  return std::exchange(orders_, {});
}

// The step launched here stays open into the next turn, so the device has it queued while the one before is
// collected and the one after is prepared.
void EngineLoop::take_turn(Orders orders) {
  for (auto& [id, group, request] : orders.added) scheduler_->add(id, std::move(request), group);
  for (const RequestId id : orders.cancelled) scheduler_->cancel(id);
  const bool launches = scheduler_->launch_forward(*runner_);
  if (launches) {
    if (scheduler_->sampling_needs_draws() && scheduler_->open_steps() > 1)
      publish(scheduler_->finish_step(*runner_));
    scheduler_->launch_sampling(*runner_);
  }
  const bool leaves_one_open = launches && runner_->overlaps() && !scheduler_->is_drafting() && !orders.pause;
  publish({});
  while (scheduler_->open_steps() > (leaves_one_open ? 1 : 0)) publish(scheduler_->finish_step(*runner_));
  if (orders.pause) pause();
}

void EngineLoop::publish(std::vector<RequestOutput> outputs) {
  const std::lock_guard lock(mutex_);
  statistics_ = scheduler_->statistics();
  statistics_.waiting += std::ssize(orders_.added);
  for (RequestOutput& output : outputs) outbox_.put(std::move(output));
  if (!outputs.empty()) for_callers_.notify_all();
}

void EngineLoop::pause() {
  std::unique_lock lock(mutex_);
  ++pauses_begun_;
  is_paused_ = true;
  for_callers_.notify_all();
  for_loop_.wait(lock, [&] { return !is_paused_; });
}

void EngineLoop::require_running() const {
  if (failure_) fail("the engine has stopped: ", *failure_);
}

}  // namespace nybble
