nybble_library(engine
  SOURCES adjustment_upload.cpp checked_device.cpp draft_runner.cpp engine.cpp fallbacks.cpp memory_budget.cpp
          memory_fit.cpp option_table.cpp options.cpp plan_report.cpp rank.cpp step_cost.cpp step_metadata.cpp
          step_orders.cpp step_runner.cpp transfer.cpp
  USES models scheduling verify)
