#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace moeferry::doctor {

/// Text outside NCCL's messages is read only if it holds one of these, so a new pattern for such text needs
/// one.
inline constexpr char kTelltales[][4] = {
    "CCL",  // Banners, and PyTorch's "NCCL error in"
    "h :",  // Librccl path :
    "  :",  // Hostname     :
    "chd",  // Watchdog caught
    "vis",  // is not divisible
    "DUE",  // DUE TO TIME LIMIT
    "rat",  // iteration
    "...",  // seq_length ......
};

/// One pass over the text, sixteen places at a time, in place of a search for each pattern.
inline bool may_hold_telltale(std::string_view text) {
  using Block = char __attribute__((vector_size(16)));
  if (text.size() < sizeof(Block) + 2) return true;
  const size_t final_block = text.size() - sizeof(Block) - 2;
  decltype(Block{} == 'x') found = {};
  for (size_t next = 0; next < final_block + sizeof(Block); next += sizeof(Block)) {
    const auto load = [&](size_t offset) {
      Block block;
      std::memcpy(&block, text.data() + std::min(next, final_block) + offset, sizeof block);
      return block;
    };
    const Block first = load(0);
    const Block second = load(1);
    const Block third = load(2);
#pragma GCC unroll 16
    for (const auto& letters : kTelltales)
      found |= (first == letters[0]) & (second == letters[1]) & (third == letters[2]);
  }
  uint64_t halves[2];
  std::memcpy(halves, &found, sizeof halves);
  return (halves[0] | halves[1]) != 0;
}

}  // namespace moeferry::doctor
