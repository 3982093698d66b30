#pragma once

#include <string>

namespace moeferry::doctor {

struct Report;

// All text passes through printable(), so that no input can send control codes to a terminal.

std::string render_text(const Report& report);
std::string render_json(const Report& report);

/// What --json prints when a command cannot run at all.
std::string render_refusal_json(const std::string& reason);

}  // namespace moeferry::doctor
