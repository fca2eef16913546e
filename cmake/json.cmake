# Defines nlohmann_json::nlohmann_json: the system's copy if there is one, else the headers in PyPI's
# nlohmann-json package, which pyproject.toml lists as a build requirement.
find_package(nlohmann_json 3.9 CONFIG QUIET)
if(NOT nlohmann_json_FOUND)
  # The same components as the bindings ask for, so that both searches settle on one interpreter.
  find_package(Python QUIET COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
  if(Python_Interpreter_FOUND)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c "import nlohmann_json; print(nlohmann_json.__path__[0])"
      OUTPUT_VARIABLE NYBBLE_JSON_PACKAGE OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  if(NOT NYBBLE_JSON_PACKAGE OR NOT EXISTS "${NYBBLE_JSON_PACKAGE}/include/nlohmann/json.hpp")
    message(FATAL_ERROR "nlohmann/json was not found. Install the system's package (nlohmann-json3-dev on "
                        "Debian and Ubuntu), or run `pip install nlohmann-json`.")
  endif()
  message(STATUS "Using nlohmann/json from ${NYBBLE_JSON_PACKAGE}")
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE "${NYBBLE_JSON_PACKAGE}/include")
endif()
