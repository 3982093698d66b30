#include <algorithm>
#include <nlohmann/json.hpp>

#include "doctor/base/error.hpp"
#include "doctor/base/format.hpp"
#include "doctor/env/manifest.hpp"

namespace moeferry::doctor {
namespace {

using nlohmann::json;

constexpr int kDeepest = 64;

bool is_variable_name(std::string_view name) {
  const auto belongs = [](char c) { return (c >= 'A' && c <= 'Z') || is_digit(c) || c == '_'; };
  return !name.empty() && !is_digit(name.front()) && std::all_of(name.begin(), name.end(), belongs);
}

// Launchers nest their variables in many places, but write them in only three ways:
// {"NAME": value}, {"name": "NAME", "value": value} and "NAME=value".
class Collector {
 public:
  explicit Collector(const std::string& label) : label_(label) {}

  void visit(const json& node, const std::string& pointer, int depth) {
    if (depth > kDeepest) throw InputError(label_ + ": it is nested too deeply");
    if (node.is_object() && node.contains("name") && node.contains("value") && node["name"].is_string()) {
      add(node["name"].get<std::string>(), node["value"], pointer);
    }
    for (const auto& item : node.items()) {
      const json& child = item.value();
      const std::string place = formatted("{}/{}", pointer, item.key());
      if (child.is_structured()) {
        visit(child, place, depth + 1);
      } else if (node.is_object()) {
        add(item.key(), child, place);
      } else if (child.is_string()) {
        const auto& text = child.get_ref<const std::string&>();
        if (contains(text, "=")) add(std::string(before(text, "=")), std::string(after(text, "=")), place);
      }
    }
  }

  const Environment& found() const { return found_; }

 private:
  void add(const std::string& name, const json& value, const std::string& pointer) {
    if (!is_variable_name(name) || value.is_null()) return;
    std::string text = value.is_string() ? value.get<std::string>() : value.dump();
    if (value.is_number_float() && text.ends_with(".0")) text.resize(text.size() - 2);
    const std::string source = formatted("{}#{}", label_, pointer);
    if (affects_communication(name) && found_.find(name) != nullptr && found_.value(name) != text) {
      throw InputError(formatted("it is ambiguous which holds: {} or {}={} ({}). Keep one of them",
                                 found_.describe(name), name, text, source));
    }
    found_.set(name, text, source);
  }

  const std::string& label_;
  Environment found_;
};

}  // namespace

size_t parse_json_manifest(const std::string& text, const std::string& label, Environment& environment) {
  Collector collector(label);
  try {
    const json document = json::parse(text, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
    collector.visit(document, "", 0);
  } catch (const json::exception& error) {
    // What follows "last read" is the file's own text, which may hold a secret.
    throw InputError(
        formatted("{}: invalid JSON: {}", label, before(after(error.what(), "] "), "; last read")));
  }
  for (const auto& [name, variable] : collector.found().all()) {
    environment.set(name, variable.value, variable.source);
  }
  return collector.found().all().size();
}

}  // namespace moeferry::doctor
