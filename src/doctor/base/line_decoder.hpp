#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace moeferry::doctor {

/// Turns the bytes of a text file, in pieces of any size, into clean lines, in bounded memory.
/// It takes UTF-8 and UTF-16, with or without a byte-order mark, and any kind of line end, and it removes
/// terminal escape sequences and NULs. A line longer than `longest_line` arrives in parts, under one number.
class LineDecoder {
 public:
  using Handler = std::function<void(std::string_view line, int64_t number)>;

  explicit LineDecoder(Handler handler, size_t longest_line = size_t{1} << 20U)
      : handler_(std::move(handler)), longest_line_(longest_line) {}

  void feed(std::string_view bytes);
  void finish();

 private:
  enum class Encoding { kUndecided, kUtf8, kUtf16Little, kUtf16Big };

  void decide_encoding();
  void transcode(std::string_view bytes);
  void split_lines(std::string_view text);
  void emit(std::string_view line);

  Handler handler_;
  size_t longest_line_;
  Encoding encoding_ = Encoding::kUndecided;
  std::string undecoded_;
  std::string partial_line_;
  std::string cleaned_;
  uint32_t high_surrogate_ = 0;
  bool follows_carriage_return_ = false;
  int64_t number_ = 1;
};

}  // namespace moeferry::doctor
