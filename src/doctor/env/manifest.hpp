#pragma once

#include <string>

#include "doctor/env/environment.hpp"

namespace moeferry::doctor {

/// Adds the variables of a .env file, a JSON file or an environment block. "-" is standard input.
/// Throws InputError if the file is malformed or ambiguous, or sets no variable.
void read_manifest(const std::string& path, Environment& environment);

/// Each returns how many variables it set.
size_t parse_dotenv(const std::string& text, const std::string& label, Environment& environment);
size_t parse_json_manifest(const std::string& text, const std::string& label, Environment& environment);

}  // namespace moeferry::doctor
