#pragma once

#include <array>
#include <string>
#include <unordered_map>
#include <vector>

#include "doctor/base/line_decoder.hpp"
#include "doctor/log/communicators.hpp"
#include "doctor/log/facts.hpp"
#include "doctor/log/record.hpp"
#include "doctor/log/training.hpp"

namespace moeferry::doctor {

/// Reads the logs of one job as streams. Its memory grows with the ranks and communicators, not the lines.
class LogAnalyzer {
 public:
  explicit LogAnalyzer(int64_t warmup_reports) : training_(warmup_reports) {}

  /// A decoder to feed one file's bytes to, and to finish. Several may be in use at once.
  LineDecoder open(const std::string& label);
  LogFacts finish();

 private:
  struct File {
    LoggedBuild unattributed;
    bool names_commit = false;
    std::optional<uint32_t> headerless_process;
  };

  /// A record from a host and pid that no second line has confirmed. Other text may be stuck to its host.
  struct HeldRecord {
    Record record;
    std::string host;
    std::string timestamp;
    std::string message;
    Location location;
  };

  struct Pid {
    std::vector<uint32_t> processes;
    std::vector<HeldRecord> held;
  };

  void read_line(std::string_view line, Location at);
  void read_free_text(std::string_view text, bool precedes_record, Location at);
  void attribute(const Record& record, Location at);
  std::optional<uint32_t> find_process(const Pid& pid, std::string_view host, bool or_longer) const;
  uint32_t add_process(std::string_view host, int64_t pid, uint32_t file);
  void release(HeldRecord& held, uint32_t process);
  void apply(const Record& record, Location at, uint32_t process_index);
  void apply_warning(const Record& record, Location at, ProcessLog& process);
  void release_all_held();
  void conclude(ProcessLog& process);

  LogFacts facts_;
  std::vector<File> files_;
  std::unordered_map<int64_t, Pid> pids_;
  std::unordered_map<std::string, uint32_t> by_name_;
  std::array<uint32_t, 4096> recent_ = {};  ///< Guesses that spare most lines the look-up by name.
  size_t held_count_ = 0;
  std::string name_;
  std::vector<Record> records_;
  Communicators communicators_;
  TrainingLog training_;
};

}  // namespace moeferry::doctor
