#include <nlohmann/json.hpp>

#include "doctor/base/text.hpp"
#include "doctor/report/render.hpp"

namespace moeferry::doctor {

std::string render_refusal_json(const std::string& reason) {
  return nlohmann::json{{"verdict", "unusable"}, {"error", printable(reason)}}.dump(2) + "\n";
}

}  // namespace moeferry::doctor
