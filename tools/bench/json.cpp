#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "bench/report.hpp"
#include "core/text.hpp"
#include "moeferry/exchange.hpp"

namespace moeferry::bench {
namespace {

using Json = nlohmann::json;

Json unless_empty(const std::string& value) { return value.empty() ? Json() : Json(value); }
template <typename Number>
Json if_positive(Number value) {
  return value > 0 ? Json(value) : Json();
}

Json traffic_json(const Traffic& traffic) {
  Json out;
  if (traffic.delivered == 0) return out;
  out["delivered"] = traffic.delivered;
  out["scale_up"] = traffic.scale_up;
  out["scale_out"] = traffic.scale_out;
  out["busiest_link"] = traffic.busiest_link;
  out["network"] = traffic.network;
  return out;
}

Json rates_json(const Row& row, const Traffic& traffic, double microseconds) {
  Json out;
  if (traffic.delivered == 0 || microseconds <= 0) return out;
  out["scale_up"] = row.rate(traffic.scale_up, microseconds);
  out["scale_out"] = row.rate(traffic.scale_out, microseconds);
  return out;
}

Json topology_json(const Setting& setting) {
  const Topology& topology = setting.topology;
  Json out;
  if (topology.nodes() == 0) return out;
  for (int node = 0; node < topology.nodes(); ++node) {
    Json& entry = out["nodes"].emplace_back();
    entry["name"] = setting.machines_of(node);
    entry["ranks"] = topology.ranks_of(node);
  }
  out["inside_nodes"] = name_of(Transport::kMemory);
  out["between_nodes"] = topology.nodes() > 1 ? Json(name_of(topology.network())) : Json();
  return out;
}

Json row_json(const Report& report, const Row& row) {
  Json out;
  out["name"] = row.name;
  out["device"] = row.shape.device;
  out["ranks"] = row.shape.ranks;
  out["nodes"] = row.shape.nodes;
  out["experts"] = row.shape.experts;
  out["top_k"] = row.shape.top_k;
  out["hidden"] = row.shape.hidden;
  out["tokens"] = row.shape.tokens;
  out["skew"] = row.shape.skew;
  out["layout"] = row.layout;
  out["output"] = unless_empty(row.output);
  out["payload"] = row.payload;
  out["combine_wire"] = row.combine_wire;
  out["timing"] = unless_empty(row.timing);
  out["sms"] = if_positive(row.sms);
  out["dispatch_us"] = if_positive(row.dispatch_us);
  out["combine_us"] = if_positive(row.combine_us);
  out["alternating_us"] = if_positive(row.alternating_us);
  const Row* floor = report.floor_of(row);
  out["floor_multiple"] = if_positive(floor != nullptr ? row.total_us() / floor->total_us() : 0);
  out["dispatch_bytes"] = traffic_json(row.dispatch_bytes);
  out["combine_bytes"] = traffic_json(row.combine_bytes);
  out["dispatch_gb_per_s"] = rates_json(row, row.dispatch_bytes, row.dispatch_us);
  out["combine_gb_per_s"] = rates_json(row, row.combine_bytes, row.combine_us);
  out["arena_bytes"] = if_positive(row.arena_bytes);
  out["failure"] = unless_empty(row.failure);
  return out;
}

std::string finish(Json out, bool passed, const Setting& setting) {
  out["verdict"] = passed ? "ok" : "failed";
  out["version"] = version();
  out["hardware"] = setting.hardware;
  out["device"] = setting.device == DeviceKind::kCuda ? "cuda" : "cpu";
  out["ranks"] = setting.ranks;
  out["launcher"] = unless_empty(setting.launcher);
  out["topology"] = topology_json(setting);
  return out.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

class PeerFields {
 public:
  PeerFields(const Json& row, std::string where) : row_(row), where_(std::move(where)) {}

  bool has(const char* name) const { return row_.contains(name) && !row_[name].is_null(); }
  double positive(const char* name) const {
    if (!has(name) || !row_[name].is_number() || !(row_[name] > 0 && row_[name] < 1e12))
      refuse(name, "a positive number");
    return row_[name];
  }
  int count(const char* name) const {
    if (!has(name) || !row_[name].is_number_integer() || row_[name] < 1 || row_[name] > kMaxRows) {
      refuse(name, "a positive integer");
    }
    return row_[name];
  }
  std::string word(const char* name, const std::vector<std::string>& choices = {}) const {
    const std::string value = has(name) && row_[name].is_string() ? row_[name].get<std::string>() : "";
    if (!choices.empty() && std::ranges::count(choices, value) == 0)
      refuse(name, "one of " + Json(choices).dump());
    if (value.empty() || std::ranges::any_of(value, [](unsigned char c) { return c < ' '; }))
      refuse(name, "a line of text");
    return value;
  }
  [[noreturn]] void refuse(const char* name, const std::string& wanted) const {
    const std::string found = !has(name)                  ? "missing"
                              : row_[name].is_primitive() ? row_[name].dump()
                                                          : row_[name].type_name();
    throw InvalidArgument(text(where_, ": \"", name, "\" is ", found, ", but must be ", wanted));
  }

 private:
  const Json& row_;
  std::string where_;
};

Row peer_row(const PeerFields& fields) {
  Row row;
  row.name = fields.word("name");
  if (row.name == kFloorName || row.name == kOurName)
    fields.refuse("name", "a name that this run does not measure");
  row.shape = {fields.word("device", {"cpu", "cuda"}),
               fields.count("ranks"),
               fields.count("experts"),
               fields.count("top_k"),
               fields.count("hidden"),
               fields.count("tokens"),
               fields.has("skew") ? fields.positive("skew") : 1,
               fields.has("nodes") ? fields.count("nodes") : 1};
  row.layout = fields.word("layout", {"rank", "expert", "slab", "padded"});
  row.payload = fields.word("payload", {"fp8", "bf16", "quantize"});
  row.dispatch_us = fields.positive("dispatch_us");
  row.combine_us = fields.positive("combine_us");
  if (fields.has("timing")) row.timing = fields.word("timing", {"graph", "host-wait", "no-wait"});
  if (fields.has("sms")) row.sms = fields.count("sms");
  return row;
}

}  // namespace

std::string render_json(const Report& report) {
  Json out;
  out["caveat"] = unless_empty(report.caveat);
  out["rows"] = Json::array();
  for (const Row& row : report.rows) out["rows"].push_back(row_json(report, row));
  return finish(out, report.passed(), report.setting);
}

std::string render_json(const SelftestReport& report) {
  Json out;
  out["soak_round_trips"] = report.soak_round_trips;
  out["checks"] = Json::array();
  for (const SelftestCheck& check : report.checks) {
    Json& entry = out["checks"].emplace_back();
    entry["name"] = check.name;
    entry["ranks_are"] = check.ranks_are;
    entry["seconds"] = check.seconds;
    entry["failure"] = unless_empty(check.failure);
  }
  return finish(out, report.passed(), report.setting);
}

std::vector<Row> read_peers(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw InvalidArgument(text("cannot read ", path));
  Json document;
  try {
    document = Json::parse(file);
  } catch (const std::exception& error) {
    throw InvalidArgument(text(path, " is not JSON: ", error.what()));
  }
  if (!document.contains("rows") || !document["rows"].is_array()) {
    throw InvalidArgument(text(path, " has no array named \"rows\""));
  }
  std::vector<Row> rows;
  for (Json& row : document["rows"]) {
    if (row.contains("sms") && row["sms"] == 0) row.erase("sms");
    rows.push_back(peer_row({row, text(path, ", row ", rows.size())}));
  }
  return rows;
}

}  // namespace moeferry::bench
