#include "doctor/log/input.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <memory>
#include <set>

#include "doctor/base/error.hpp"
#include "doctor/base/file.hpp"
#include "doctor/base/format.hpp"
#include "doctor/base/path.hpp"

namespace moeferry::doctor {
namespace {

constexpr std::pair<std::string_view, const char*> kOtherCompression[] = {
    {"\x28\xb5\x2f\xfd", "zstd"}, {"\xfd\x37zXZ", "xz"}, {"BZh91AY", "bzip2"}, {"PK\x03\x04", "zip"}};

class Reader {
 public:
  Reader(LogAnalyzer& analyzer, Findings& findings) : analyzer_(analyzer), findings_(findings) {}

  void read(const std::string& path, bool was_named) {
    try {
      if (path == "-") {
        read_stream(Descriptor(dup(STDIN_FILENO)), "standard input");
        return;
      }
      struct stat status = {};
      if (stat(path.c_str(), &status) != 0) throw_system_error(path);
      // Links can lead to a file twice, or back into a folder.
      if (!visited_.insert({status.st_dev, status.st_ino}).second) return;
      if (S_ISDIR(status.st_mode)) {
        for (const FolderEntry& entry : list_folder(path, path)) read(path_in(path, entry.name), false);
      } else if (S_ISREG(status.st_mode) || was_named) {
        read_stream(Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC)), path);
      }
    } catch (const InputError& error) {
      findings_.unreadable(error.what(),
                           "Give logs as plain text or whole gzip files, or pipe them in as \"-\".");
    }
  }

 private:
  void read_stream(Descriptor file, const std::string& label) {
    if (!file) throw_system_error(label);
    // zlib passes through whatever is not gzip.
    const std::unique_ptr<gzFile_s, int (*)(gzFile)> stream(gzdopen(file.get(), "rb"), gzclose);
    if (!stream) throw_system_error(label);
    file.release();
    gzbuffer(stream.get(), 64U << 10U);
    LineDecoder decoder = analyzer_.open(label);
    int count = 0;
    for (bool is_first = true; (count = gzread(stream.get(), buffer_.data(), buffer_.size())) > 0;
         is_first = false) {
      const std::string_view bytes(buffer_.data(), count);
      if (is_first) refuse_other_compression(bytes, label);
      decoder.feed(bytes);
    }
    decoder.finish();
    int code = Z_OK;
    const std::string_view cause = after(gzerror(stream.get(), &code), ": ");
    if (code == Z_OK) return;
    throw InputError(
        formatted("{}: {}{}", label, code == Z_ERRNO ? "" : "its gzip data is damaged: ", cause));
  }

  static void refuse_other_compression(std::string_view start, const std::string& label) {
    for (const auto& [magic, name] : kOtherCompression) {
      if (start.starts_with(magic))
        throw InputError(formatted("{}: compressed with {}; unpack it", label, name));
    }
  }

  LogAnalyzer& analyzer_;
  Findings& findings_;
  std::set<FileId> visited_;
  std::string buffer_ = std::string(256U << 10U, '\0');
};

}  // namespace

void read_logs(const Strings& paths, LogAnalyzer& analyzer, Findings& findings) {
  Reader reader(analyzer, findings);
  for (const std::string& path : paths) reader.read(path, true);
}

}  // namespace moeferry::doctor
