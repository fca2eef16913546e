nybble_library(verify
  SOURCES device_matrix.cpp first_use.cpp generated_stack.cpp latent_trials.cpp problems.cpp selftest.cpp trial.cpp
          trial_arguments.cpp
  USES layers)
