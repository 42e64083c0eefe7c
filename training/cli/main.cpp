#include <exception>
#include <iostream>

#include "cli/options.h"
#include "cli/run.h"

int main(int argc, char** argv) {
  try {
    if (const auto options = trainer::parse_options(argc, argv)) trainer::run(*options);
    return 0;
  } catch (const trainer::UsageError& error) {
    std::cerr << "stepfuse-train: " << error.what() << "\nRun with --help for the flags.\n";
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "stepfuse-train: " << error.what() << '\n';
    return 1;
  }
}
