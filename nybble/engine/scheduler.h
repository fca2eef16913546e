#pragma once

#include <deque>
#include <vector>

#include "nybble/engine/options.h"
#include "nybble/engine/page_pool.h"
#include "nybble/engine/request.h"
#include "nybble/engine/runner.h"

namespace nybble {

// Decides what each step holds. Requests start in the order that they came. One starts only when the pool
// has every page that it could need, so once started it never waits.
class Scheduler {
 public:
  // `pool` must outlive the scheduler.
  Scheduler(StepLimits limits, PagePool& pool) : limits_(limits), pool_(&pool) {}

  RequestId add(Request request);
  // An unknown or finished request is ignored.
  void cancel(RequestId id);
  [[nodiscard]] bool has_requests() const { return !waiting_.empty() || !running_.empty(); }

  // If the runner throws, no request has advanced and the step can be taken again.
  std::vector<TokenEvent> step(Runner& runner);

 private:
  struct Sequence {
    RequestId id = 0;
    Request request;
    int64_t cached = 0;  // tokens whose keys and values are in `pages`
    std::vector<int32_t> pages = {};

    [[nodiscard]] int64_t pending() const { return std::ssize(request.tokens) - cached; }
    [[nodiscard]] SequenceRun next_run(int64_t most_tokens) const;
    TokenEvent append(int32_t token);
  };

  void admit();
  void fill_runs();
  void retire(RequestId id);

  StepLimits limits_;
  PagePool* pool_;
  RequestId next_id_ = 0;
  std::deque<Sequence> waiting_;
  std::vector<Sequence> running_;  // oldest first; only the last can be in the middle of its prompt
  // One entry for each of running_, kept between steps to save allocations.
  std::vector<SequenceRun> runs_;
  std::vector<int32_t> next_tokens_;
};

}  // namespace nybble
