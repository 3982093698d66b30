#include "doctor/base/sha256.hpp"

#ifdef MOEFERRY_HAS_OPENSSL
// The newer EVP interface needs dlopen and configuration files, which a static binary cannot count on.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>
#else
#include <picosha2.h>
#endif

namespace moeferry::doctor {
namespace {

constexpr size_t kDigestBytes = 32;

#ifdef MOEFERRY_HAS_OPENSSL
class Hasher {
 public:
  Hasher() { SHA256_Init(&state_); }
  void add(std::string_view bytes) { SHA256_Update(&state_, bytes.data(), bytes.size()); }
  void finish(unsigned char* digest) { SHA256_Final(digest, &state_); }

 private:
  SHA256_CTX state_ = {};
};
#else
class Hasher {
 public:
  void add(std::string_view bytes) { state_.process(bytes.begin(), bytes.end()); }
  void finish(unsigned char* digest) {
    state_.finish();
    state_.get_hash_bytes(digest, digest + kDigestBytes);
  }

 private:
  picosha2::hash256_one_by_one state_;
};
#endif

}  // namespace

std::string sha256_of(const MappedFile& file) {
  constexpr size_t kStep = 4U << 20U;
  Hasher hasher;
  for (size_t offset = 0; offset < file.bytes().size(); offset += kStep) {
    const std::string_view piece = file.bytes().substr(offset, kStep);
    hasher.add(piece);
    file.release(offset, piece.size());
  }
  unsigned char digest[kDigestBytes];
  hasher.finish(digest);
  return as_hex({reinterpret_cast<const char*>(digest), sizeof digest});
}

std::string as_hex(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string hex;
  for (const unsigned char byte : bytes) hex += {kDigits[byte >> 4U], kDigits[byte & 0xfU]};
  return hex;
}

}  // namespace moeferry::doctor
