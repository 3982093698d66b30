#pragma once

#include <string>

namespace moeferry::doctor {

/// What --json prints when a command cannot run at all.
std::string render_refusal_json(const std::string& reason);

}  // namespace moeferry::doctor
