#include "doctor/env/manifest.hpp"

#include <fcntl.h>
#include <unistd.h>

#include "doctor/base/error.hpp"
#include "doctor/base/file.hpp"
#include "doctor/base/format.hpp"
#include "doctor/base/line_decoder.hpp"

namespace moeferry::doctor {
namespace {

// Reads the assignments that a shell and a .env reader agree on, and refuses the rest.
class DotenvParser {
 public:
  DotenvParser(std::string_view text, const std::string& label, Environment& environment)
      : text_(text), rest_(text), label_(label), environment_(environment) {}

  size_t parse() {
    size_t count = 0;
    while (!(rest_ = trim(rest_)).empty()) {
      if (rest_.starts_with('#') || rest_.starts_with("set -") || rest_.starts_with("set +")) {
        rest_ = after(rest_, "\n");
      } else if (!consume(rest_, ";") && !consume(rest_, "\\\n") && !consume(rest_, "export ") &&
                 !consume(rest_, "export\t") && !consume(rest_, "declare -x ")) {
        read_assignment();
        ++count;
      }
    }
    return count;
  }

 private:
  void read_assignment() {
    advance_line_number();
    const std::string name(leading(rest_, is_word_character));
    rest_.remove_prefix(name.size());
    skip_blanks();
    if (name.empty() || !consume(rest_, "=")) {
      fail("expected NAME=VALUE. Give a .env or JSON file; for a script, pass the output of `env -0`");
    }
    environment_.set(name, read_value(), formatted("{}:{}", label_, line_));
  }

  std::string read_value() {
    std::string value;
    while (true) {
      const std::string_view blanks = skip_blanks();
      if (rest_.empty() || rest_.starts_with('\n') || rest_.starts_with("\\\n") || rest_ == ";") return value;
      if (rest_.starts_with(";\n") || (rest_.starts_with("; ") && starts_assignment(rest_.substr(2))))
        return value;
      if (!blanks.empty() && (rest_.starts_with('#') || starts_assignment(rest_))) return value;
      if (!value.empty()) value += blanks;
      if (rest_.starts_with("\xe2\x80\x9c") || rest_.starts_with("\xe2\x80\x98")) {
        fail("a typographic quote would become part of the value; use a plain one");
      }
      // Inside a bare value a quote is only a quote if it closes on the same line, as in A=x"y z".
      const char quote = rest_.front();
      const bool opens = value.empty() || before(rest_.substr(1), "\n").find(quote) != std::string_view::npos;
      if ((quote == '"' || quote == '\'') && opens) {
        read_quoted(value);
      } else {
        read_character(value);
      }
    }
  }

  void read_quoted(std::string& value) {
    const char quote = take();
    while (!rest_.starts_with(quote)) {
      if (rest_.empty()) fail("a quote is never closed");
      if (quote == '\'') {
        value += take();
      } else if (consume(rest_, "\\\"")) {
        value += '"';
      } else {
        read_character(value);
      }
    }
    take();
  }

  // A variable that the file has not set is empty, as in a fresh shell.
  void read_character(std::string& value) {
    if (consume(rest_, "${")) {
      const std::string_view inside = before(rest_, "}");
      if (inside.size() == rest_.size()) fail("a brace is never closed");
      rest_.remove_prefix(inside.size() + 1);
      const std::string_view name = leading(inside, is_word_character);
      const std::string current = environment_.value(std::string(name));
      std::string_view fallback = inside.substr(name.size());
      const bool has_fallback = consume(fallback, ":-") || consume(fallback, ":=") || consume(fallback, "-");
      value += current.empty() && has_fallback ? fallback : current;
    } else if (rest_.starts_with('$') && !leading(rest_.substr(1), is_word_character).empty()) {
      const std::string_view name = leading(rest_.substr(1), is_word_character);
      value += environment_.value(std::string(name));
      rest_.remove_prefix(name.size() + 1);
    } else {
      value += take();
    }
    if (value.size() > kLongestValue) fail("the value is longer than a process may be given");
  }

  static bool starts_assignment(std::string_view text) {
    consume(text, "export ");
    const std::string_view name = leading(text, is_word_character);
    return !name.empty() && name.front() >= 'A' && name.front() <= 'Z' &&
           text.substr(name.size()).starts_with('=');
  }

  std::string_view skip_blanks() {
    const std::string_view blanks = leading(rest_, [](char c) { return c == ' ' || c == '\t'; });
    rest_.remove_prefix(blanks.size());
    return blanks;
  }

  char take() {
    const char c = rest_.front();
    rest_.remove_prefix(1);
    return c;
  }

  void advance_line_number() {
    for (; text_.data() < rest_.data(); text_.remove_prefix(1)) line_ += text_.front() == '\n' ? 1 : 0;
  }

  // The line itself is not quoted, since it may hold a secret.
  [[noreturn]] void fail(const char* reason) const {
    throw InputError(formatted("{}:{}: {}", label_, line_, reason));
  }

  static constexpr size_t kLongestValue = 128U << 10U;

  std::string_view text_;
  std::string_view rest_;
  const std::string& label_;
  Environment& environment_;
  int64_t line_ = 1;
};

// As in /proc/PID/environ and the output of `env -0`: no quoting, and a NUL after each entry.
bool is_environment_block(std::string_view bytes) {
  const std::string_view first = bytes.substr(0, bytes.find('\0'));
  return bytes.ends_with('\0') && contains(first, "=") && !contains(first, "\n");
}

}  // namespace

size_t parse_dotenv(const std::string& text, const std::string& label, Environment& environment) {
  return DotenvParser(text, label, environment).parse();
}

void read_manifest(const std::string& path, Environment& environment) {
  const std::string label = path == "-" ? "standard input" : path;
  const Descriptor file(path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) throw_system_error(label);
  const std::string bytes = read_to_end(file, label);
  if (is_environment_block(bytes)) {
    for (const std::string& entry : split(bytes, {"\0", 1})) environment.assign(entry, label);
    return;
  }
  std::string text;
  LineDecoder decoder([&](std::string_view line, int64_t) { text.append(line).append("\n"); }, SIZE_MAX);
  decoder.feed(bytes);
  decoder.finish();
  const std::string_view start = trim(text);
  const bool is_json = start.starts_with('{') || start.starts_with('[') || start.starts_with('/');
  if ((is_json ? parse_json_manifest : parse_dotenv)(text, label, environment) == 0) {
    throw InputError(label + ": it sets no environment variable");
  }
}

}  // namespace moeferry::doctor
