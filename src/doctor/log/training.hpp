#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "doctor/log/facts.hpp"

namespace moeferry::doctor {

/// Sums up the progress lines of Megatron-LM and Primus.
class TrainingLog {
 public:
  explicit TrainingLog(int64_t warmup_reports) : warmup_reports_(warmup_reports) {}

  void read(std::string_view line, Location at);
  std::optional<TrainingSummary> summary() const;

 private:
  struct Mean {
    double sum = 0;
    int64_t count = 0;

    void add(double value);
    std::optional<double> value() const;
  };

  /// Rates are averaged as their inverses, which gives the total work over the total time.
  struct Means {
    Mean milliseconds;
    Mean global_batch;
    Mean inverse_tflops;
    Mean inverse_tokens;
  };

  /// Which iterations have been counted, since one line often reaches several files.
  class Seen {
   public:
    bool is_first_time(int64_t iteration);

   private:
    std::vector<bool> bits_;
  };

  void read_iteration(std::string_view field);
  void read_field(std::string_view field, bool is_whole, Location at);

  int64_t warmup_reports_;
  TrainingSummary summary_;
  Means warmup_;
  Means steady_;
  Seen reported_;
  Seen with_nan_;
  Seen with_skip_;
  int64_t iteration_ = 0;
  bool is_new_report_ = false;
  int64_t sequence_length_ = 0;
  int64_t world_size_ = 0;
};

}  // namespace moeferry::doctor
