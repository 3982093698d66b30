#include "doctor/base/text.hpp"

#include <algorithm>
#include <bit>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace moeferry::doctor {
namespace {

char to_lower(char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c; }

bool is_displayable(uint32_t code) {
  const bool control = code < 0x20 || (code >= 0x7f && code <= 0x9f);
  const bool reorders_text = code == 0x61c || code == 0x200e || code == 0x200f ||
                             (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return !control && !reorders_text && !surrogate && code <= 0x10ffff;
}

// The length of the character that `text` starts with, or 0 if it must be escaped.
size_t displayable_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return is_displayable(lead) ? 1 : 0;
  if (lead < 0xc0 || lead >= 0xf8) return 0;
  const size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
  if (text.size() < length) return 0;
  uint32_t code = lead & (0x7fU >> length);
  for (size_t i = 1; i < length; ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    if ((byte & 0xc0U) != 0x80) return 0;
    code = code << 6U | (byte & 0x3fU);
  }
  constexpr uint32_t kSmallestOfLength[] = {0, 0, 0x80, 0x800, 0x10000};
  return code >= kSmallestOfLength[length] && is_displayable(code) ? length : 0;
}

}  // namespace

size_t find_text(std::string_view text, std::string_view wanted, size_t from) {
#ifdef __SSE2__
  // Tests sixteen places at once for the first and the last character, and compares in full where both fit.
  constexpr size_t kBlock = sizeof(__m128i);
  if (!wanted.empty() && from <= text.size() && text.size() - from >= wanted.size() - 1 + kBlock) {
    const __m128i first = _mm_set1_epi8(wanted.front());
    const __m128i last = _mm_set1_epi8(wanted.back());
    const auto load = [](const char* bytes) {
      return _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes));
    };
    const size_t span = wanted.size() - 1;
    const char* const final_block = text.data() + text.size() - span - kBlock;
    for (const char* block = text.data() + from;; block += kBlock) {
      block = std::min(block, final_block);
      const __m128i fits =
          _mm_and_si128(_mm_cmpeq_epi8(load(block), first), _mm_cmpeq_epi8(load(block + span), last));
      for (unsigned bits = _mm_movemask_epi8(fits); bits != 0; bits &= bits - 1) {
        const char* const place = block + std::countr_zero(bits);
        size_t same = 1;
        while (same < span && place[same] == wanted[same]) ++same;
        if (same >= span) return place - text.data();
      }
      if (block == final_block) return std::string_view::npos;
    }
  }
#endif
  return text.find(wanted, from);
}

std::string_view after(std::string_view text, std::string_view marker) {
  const size_t at = find_text(text, marker);
  return at == std::string_view::npos ? std::string_view() : text.substr(at + marker.size());
}

std::string_view before(std::string_view text, std::string_view marker) {
  return text.substr(0, marker.size() == 1 ? text.find(marker.front()) : find_text(text, marker));
}

std::string_view leading(std::string_view text, bool (*belongs)(char)) {
  size_t length = 0;
  while (length < text.size() && belongs(text[length])) ++length;
  return text.substr(0, length);
}

std::string_view trim(std::string_view text) {
  const auto is_space = [](char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; };
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  return text;
}

std::string lowercase(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = to_lower(c);
  return result;
}

bool equals_ignoring_case(std::string_view left, std::string_view right) {
  return left.size() == right.size() && lowercase(left) == lowercase(right);
}

Strings split(std::string_view text, std::string_view separators) {
  Strings pieces;
  if (text.empty()) return pieces;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find_first_of(separators, start), text.size());
    pieces.emplace_back(text.substr(start, end - start));
    start = end + 1;
  }
  return pieces;
}

Strings words(std::string_view text) {
  Strings pieces = split(text, " \t\r\n");
  std::erase(pieces, "");
  return pieces;
}

std::string join(const Strings& pieces, std::string_view separator) {
  std::string result;
  for (const std::string& piece : pieces) {
    if (&piece != pieces.data()) result += separator;
    result += piece;
  }
  return result;
}

std::string abridge(const Strings& items) {
  constexpr size_t kShown = 4;
  if (items.size() <= kShown) return join(items, ", ");
  return join({items.begin(), items.begin() + kShown}, ", ") + " and " +
         std::to_string(items.size() - kShown) + " more";
}

bool has(const Strings& list, std::string_view wanted) {
  return std::find(list.begin(), list.end(), wanted) != list.end();
}

void add_once(Strings& list, std::string_view item) {
  if (!has(list, item)) list.emplace_back(item);
}

std::optional<int64_t> leading_integer(std::string_view text) {
  size_t length = 0;
  int64_t value = 0;
  for (; length < text.size() && is_digit(text[length]); ++length) {
    if (__builtin_mul_overflow(value, 10, &value) ||
        __builtin_add_overflow(value, text[length] - '0', &value)) {
      return std::nullopt;
    }
  }
  return length == 0 ? std::nullopt : std::optional(value);
}

std::string as_ranges(const std::vector<int64_t>& sorted) {
  Strings ranges;
  for (size_t first = 0; first < sorted.size();) {
    size_t last = first;
    while (last + 1 < sorted.size() && sorted[last + 1] - 1 <= sorted[last]) ++last;
    ranges.push_back(std::to_string(sorted[first]));
    if (sorted[last] != sorted[first]) ranges.back().append("-").append(std::to_string(sorted[last]));
    first = last + 1;
  }
  return join(ranges, ", ");
}

std::string counted(int64_t count, std::string_view noun) {
  return std::to_string(count).append(" ").append(noun).append(count == 1 ? "" : "s");
}

std::string printable(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string result;
  while (!text.empty()) {
    const size_t length = displayable_length(text);
    if (length == 0) {
      const auto byte = static_cast<unsigned char>(text.front());
      result += {'\\', 'x', kHex[byte >> 4U], kHex[byte & 0xfU]};
    }
    result += text.substr(0, length);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

}  // namespace moeferry::doctor
