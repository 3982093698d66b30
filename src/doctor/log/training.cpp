#include "doctor/log/training.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "doctor/base/format.hpp"

namespace moeferry::doctor {
namespace {

constexpr int64_t kMostIterations = 1 << 24;

// "  seq_length ........ 4096", from the list of arguments.
void read_argument(std::string_view line, std::string_view name, int64_t& value) {
  const std::string_view dots = after(line, name);
  const size_t digits = dots.find_first_not_of(". ");
  if (digits != std::string_view::npos) value = leading_integer(dots.substr(digits)).value_or(value);
}

}  // namespace

void TrainingLog::Mean::add(double value) {
  if (!std::isfinite(value) || value <= 0) return;
  sum += value;
  ++count;
}

std::optional<double> TrainingLog::Mean::value() const {
  return count == 0 ? std::nullopt : std::optional(sum / static_cast<double>(count));
}

bool TrainingLog::Seen::is_first_time(int64_t iteration) {
  if (iteration >= kMostIterations) return true;
  if (static_cast<size_t>(iteration) >= bits_.size()) bits_.resize(iteration + 1);
  const bool was_seen = bits_[iteration];
  bits_[iteration] = true;
  return !was_seen;
}

void TrainingLog::read(std::string_view line, Location at) {
  if (!contains(line, "iteration")) {
    if (!contains(line, "....")) return;
    read_argument(line, " seq_length .", sequence_length_);
    read_argument(line, " world_size .", world_size_);
    return;
  }
  // Fields are taken even without an iteration ahead of them: a splice puts them on a line of their own.
  if (line.find('|') == std::string_view::npos && !contains(line, "iterations:")) return;
  while (!line.empty()) {
    const size_t bar = line.find('|');
    const std::string_view field = line.substr(0, bar);
    read_iteration(field);
    read_field(field, bar != std::string_view::npos, at);
    line.remove_prefix(bar == std::string_view::npos ? line.size() : bar + 1);
  }
}

// "iteration   12/  100"
void TrainingLog::read_iteration(std::string_view field) {
  std::string_view rest = trim(after(field, "iteration "));
  const auto iteration = leading_integer(rest);
  rest = trim(rest.substr(leading(rest, is_digit).size()));
  if (!iteration || !consume(rest, "/")) return;
  iteration_ = *iteration;
  is_new_report_ = reported_.is_first_time(iteration_);
  summary_.reports += is_new_report_ ? 1 : 0;
  summary_.last_iteration = std::max(summary_.last_iteration, iteration_);
  summary_.planned_iterations =
      std::max(summary_.planned_iterations, leading_integer(trim(rest)).value_or(0));
}

void TrainingLog::read_field(std::string_view field, bool is_whole, Location at) {
  const size_t colon = field.rfind(": ");
  if (colon == std::string_view::npos || summary_.reports == 0) return;
  const std::string_view name = field.substr(0, colon);
  const std::string_view text = trim(field.substr(colon + 1));
  const auto count = [&](Seen& seen, int64_t& total, Quote& first, int64_t amount) {
    if (amount == 0 || !seen.is_first_time(iteration_)) return;
    total += std::min(amount, kMostIterations);  // Megatron resets these after every line.
    first.keep_first(formatted("iteration {}: {}", iteration_, trim(field)), at);
  };
  if (name.ends_with("nan iterations")) {
    count(with_nan_, summary_.nan_iterations, summary_.first_nan, leading_integer(text).value_or(0));
  } else if (name.ends_with("skipped iterations")) {
    count(with_skip_, summary_.skipped_iterations, summary_.first_skip, leading_integer(text).value_or(0));
  } else if (name.ends_with("lm loss") && equals_ignoring_case(text, "nan")) {
    summary_.first_nan.keep_first(formatted("iteration {}: {}", iteration_, trim(field)), at);
  }

  // Primus follows the current value with a running mean, as "a/b" or "a (avg b)".
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const std::string_view rest(end, text.data() + text.size() - end);
  if (!is_new_report_ || error != std::errc() ||
      !(is_whole || rest.starts_with('/') || rest.starts_with(" (")))
    return;
  Means& means = summary_.reports <= warmup_reports_ ? warmup_ : steady_;
  if (name.ends_with("elapsed time per iteration (ms)")) means.milliseconds.add(value);
  if (name.ends_with("global batch size")) means.global_batch.add(value);
  if (value > 0 && contains(name, "TFLOP/s/GPU")) means.inverse_tflops.add(1 / value);
  if (value > 0 && contains(name, "tokens/s/GPU")) means.inverse_tokens.add(1 / value);
}

std::optional<TrainingSummary> TrainingLog::summary() const {
  if (summary_.reports == 0) return std::nullopt;
  TrainingSummary summary = summary_;
  const bool has_steady = summary.reports > warmup_reports_;
  const Means& means = has_steady ? steady_ : warmup_;
  summary.warmup_reports = has_steady ? warmup_reports_ : 0;
  summary.milliseconds_per_iteration = means.milliseconds.value();
  if (const auto inverse = means.inverse_tflops.value()) summary.tflops_per_gpu = 1 / *inverse;
  const auto batch = means.global_batch.value();
  if (const auto inverse = means.inverse_tokens.value()) {
    summary.tokens_per_second_per_gpu = 1 / *inverse;
  } else if (batch && summary.milliseconds_per_iteration && sequence_length_ > 0 && world_size_ > 0) {
    summary.tokens_per_second_per_gpu = *batch * static_cast<double>(sequence_length_) * 1000 /
                                        *summary.milliseconds_per_iteration /
                                        static_cast<double>(world_size_);
  }
  return summary;
}

}  // namespace moeferry::doctor
