#include "doctor/base/line_decoder.hpp"

#include <algorithm>

#include "doctor/base/text.hpp"

namespace moeferry::doctor {
namespace {

constexpr char kEscape = '\x1b';
constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";
constexpr std::string_view kNoBreakSpace = "\xc2\xa0";  // What a web page or a chat leaves in a paste.
constexpr size_t kBytesToDecide = 16;

void append_utf8(std::string& text, uint32_t code) {
  const unsigned trailing = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  constexpr uint32_t kLead[] = {0, 0xc0, 0xe0, 0xf0};
  text += static_cast<char>(kLead[trailing] | code >> (6 * trailing));
  for (unsigned i = trailing; i-- > 0;) text += static_cast<char>(0x80U | (code >> (6 * i) & 0x3fU));
}

bool is_plain(std::string_view text) {
  const auto lacks = [&](char c) { return text.find(c) == std::string_view::npos; };
  return lacks(kEscape) && lacks('\0') && lacks(kNoBreakSpace.front()) && lacks(kUtf8Mark.front());
}

// The length of the escape sequence that `text` starts with.
size_t escape_length(std::string_view text) {
  if (text.size() < 2) return 1;
  size_t end = 2;
  if (text[1] == '[') {
    while (end < text.size() && text[end] >= 0x20 && text[end] < 0x40) ++end;
    return std::min(end + 1, text.size());
  }
  if (text[1] == ']') {
    end = text.find_first_of("\a\x1b", end);
    if (end == std::string_view::npos) return 2;  // Unterminated: keep the text that follows.
    return text[end] == '\a' ? end + 1 : end;
  }
  return text[1] == '(' || text[1] == ')' ? std::min<size_t>(3, text.size()) : 2;
}

}  // namespace

void LineDecoder::feed(std::string_view bytes) {
  if (encoding_ == Encoding::kUtf8) {
    split_lines(bytes);
  } else if (encoding_ != Encoding::kUndecided) {
    transcode(bytes);
  } else {
    undecoded_ += bytes;
    if (undecoded_.size() >= kBytesToDecide) decide_encoding();
  }
}

void LineDecoder::finish() {
  if (encoding_ == Encoding::kUndecided) decide_encoding();
  if (!partial_line_.empty()) emit(partial_line_);
  partial_line_.clear();
}

void LineDecoder::decide_encoding() {
  std::string start;
  start.swap(undecoded_);
  // Without a mark, UTF-16 shows in its ASCII characters: every other byte is zero.
  size_t zeros[2] = {0, 0};
  const size_t sample = std::min(start.size(), kBytesToDecide);
  for (size_t i = 0; i < sample; ++i) zeros[i % 2] += start[i] == 0 ? 1 : 0;
  encoding_ = Encoding::kUtf8;
  if (start.starts_with("\xff\xfe") || (zeros[0] == 0 && zeros[1] * 4 > sample)) {
    encoding_ = Encoding::kUtf16Little;
  } else if (start.starts_with("\xfe\xff") || (zeros[1] == 0 && zeros[0] * 4 > sample)) {
    encoding_ = Encoding::kUtf16Big;
  }
  feed(start);
}

void LineDecoder::transcode(std::string_view bytes) {
  undecoded_ += bytes;
  const size_t low = encoding_ == Encoding::kUtf16Little ? 0 : 1;
  std::string text;
  text.reserve(undecoded_.size() / 2);
  size_t at = 0;
  for (; at + 1 < undecoded_.size(); at += 2) {
    const uint32_t unit = static_cast<unsigned char>(undecoded_[at + low]) |
                          static_cast<uint32_t>(static_cast<unsigned char>(undecoded_[at + 1 - low])) << 8U;
    if (unit < 0x80) {
      text += static_cast<char>(unit);
    } else if (unit >= 0xd800 && unit < 0xdc00) {
      high_surrogate_ = unit - 0xd800;
    } else {
      const bool completes_pair = unit >= 0xdc00 && unit < 0xe000;
      append_utf8(text, completes_pair ? 0x10000 + (high_surrogate_ << 10U) + (unit - 0xdc00) : unit);
    }
  }
  undecoded_.erase(0, at);
  split_lines(text);
}

void LineDecoder::split_lines(std::string_view text) {
  // Both searches are kept between lines: a file with only one kind of line end is then scanned once.
  size_t feed_at = text.find('\n');
  size_t return_at = text.find('\r');
  const bool all_plain = is_plain(text);
  for (size_t start = 0; start < text.size();) {
    if (feed_at < start) feed_at = text.find('\n', start);
    if (return_at < start) return_at = text.find('\r', start);
    const size_t end = std::min(feed_at, return_at);
    const std::string_view piece = text.substr(start, end - start);
    if (end == std::string_view::npos) {
      partial_line_ += piece;
      follows_carriage_return_ = false;
      break;
    }
    const bool ends_crlf = follows_carriage_return_ && piece.empty() && end == feed_at;
    follows_carriage_return_ = end == return_at;
    start = end + 1;
    if (ends_crlf) continue;
    if (!partial_line_.empty()) {
      emit(partial_line_ += piece);
      partial_line_.clear();
    } else if (all_plain) {
      handler_(piece, number_);
    } else {
      emit(piece);
    }
    ++number_;
  }
  if (partial_line_.size() > longest_line_) {
    // The tail is kept, since a message may have begun at the end of a long run of other output.
    const size_t head = partial_line_.size() - longest_line_ / 16;
    emit(std::string_view(partial_line_).substr(0, head));
    partial_line_.erase(0, head);
  }
}

void LineDecoder::emit(std::string_view line) {
  consume(line, kUtf8Mark);  // On any line, because files get concatenated.
  if (is_plain(line)) {
    handler_(line, number_);
    return;
  }
  cleaned_.clear();
  while (!line.empty()) {
    if (line.front() == kEscape) {
      line.remove_prefix(escape_length(line));
    } else if (consume(line, kNoBreakSpace)) {
      cleaned_ += ' ';
    } else {
      if (line.front() != 0) cleaned_ += line.front();
      line.remove_prefix(1);
    }
  }
  handler_(cleaned_, number_);
}

}  // namespace moeferry::doctor
