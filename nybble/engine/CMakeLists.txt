nybble_library(engine
  SOURCES checked_device.cpp engine.cpp fallbacks.cpp memory_budget.cpp options.cpp page_pool.cpp
          plan_report.cpp request.cpp scheduler.cpp step_metadata.cpp step_runner.cpp
  USES models verify)
