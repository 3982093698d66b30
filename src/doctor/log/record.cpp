#include "doctor/log/record.hpp"

#include <optional>

#include "doctor/base/text.hpp"
#include "doctor/log/prefix.hpp"

namespace moeferry::doctor {
namespace {

constexpr std::string_view kMarker = "NCCL ";
constexpr size_t kLongestHeader = 512;

std::optional<Record::Level> level_named(std::string_view word) {
  if (begins(word, "INFO")) return Record::Level::kInfo;
  if (begins(word, "WARN")) return Record::Level::kWarning;
  if (begins(word, "ATTN")) return Record::Level::kAttention;
  return std::nullopt;
}

template <typename Belongs>
inline std::string_view take_last(std::string_view& text, Belongs belongs) {
  size_t start = text.size();
  while (start > 0 && belongs(text[start - 1])) --start;
  const std::string_view taken = text.substr(start);
  text.remove_suffix(taken.size());
  return taken;
}

bool drop_last(std::string_view& text, char last) {
  if (!text.ends_with(last)) return false;
  text.remove_suffix(1);
  return true;
}

// Reads "[TIMESTAMP] HOST:PID:TID [DEV" backwards from the end of `text`.
bool read_header(std::string_view text, Record& record) {
  const auto digit = [](char c) { return is_digit(c); };
  take_last(text, [](char c) { return is_digit(c) || c == '-'; });
  if (!drop_last(text, '[') || !drop_last(text, ' ') || take_last(text, digit).empty() ||
      !drop_last(text, ':'))
    return false;
  const auto pid = leading_integer(take_last(text, digit));
  if (!pid || !drop_last(text, ':')) return false;
  record.pid = *pid;
  record.host = take_last(text, [](char c) { return is_word_character(c) || c == '-'; });
  constexpr std::string_view kStamp = "[2000-01-01 00:00:00";
  const size_t open = text.ends_with("] ") ? text.rfind('[') : std::string_view::npos;
  if (open != std::string_view::npos && text.size() - open > kStamp.size() && text[open + 5] == '-') {
    record.timestamp = text.substr(open + 1, text.size() - open - 3);
  }
  return true;
}

// A warning has its source location between the header and the marker, and that may hold brackets too.
void find_header(std::string_view ahead, Record& record) {
  if (ahead.size() > kLongestHeader) ahead.remove_prefix(ahead.size() - kLongestHeader);
  for (size_t close = ahead.rfind(']'); close != std::string_view::npos; close = ahead.rfind(']')) {
    ahead = ahead.substr(0, close);
    if (read_header(ahead, record) || record.level == Record::Level::kInfo) return;
  }
}

}  // namespace

std::string_view split_records(std::string_view line, std::vector<Record>& records) {
  records.clear();
  std::string_view head = line;
  size_t start = 0;
  for (size_t at = find_text(line, kMarker); at != std::string_view::npos;
       at = find_text(line, kMarker, at + 1)) {
    const auto level = level_named(line.substr(at + kMarker.size(), 4));
    if (!level) continue;
    const std::string_view ahead = line.substr(start, at - start);
    Record record{*level};
    find_header(ahead, record);
    if (records.empty()) {
      head = ahead;
    } else {
      const size_t end = record.host.empty() ? ahead.size() : record.host.end() - ahead.begin();
      records.back().message = trim(ahead.substr(0, end));
      records.back().precedes_splice = record.follows_splice = true;
    }
    start = at + kMarker.size() + 4;
    record.message = trim(line.substr(start));
    records.push_back(record);
  }
  // Container runtimes and log collectors wrap each line in a JSON object.
  if (begins(line, "{\"")) {
    for (Record& record : records)
      record.message = before(before(before(record.message, "\\n"), "\\r"), "\"");
  }
  return head;
}

}  // namespace moeferry::doctor
