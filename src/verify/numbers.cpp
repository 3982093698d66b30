#include "verify/numbers.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace moeferry::verify {
namespace {

constexpr float kLargestE4M3 = 448.0F;

struct Format {
  int exponent_bits;
  int mantissa_bits;
  std::uint32_t overflow;  // What a magnitude beyond the range becomes.

  int lowest_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  std::uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
};

Format format_of(DType dtype) {
  if (dtype == DType::kBFloat16) return {8, 7, 0x7f80};
  if (dtype == DType::kFloat16) return {5, 10, 0x7c00};
  return {4, 3, 0x7e};
}

double power_of_two(int exponent) { return std::bit_cast<double>(std::uint64_t(exponent + 1023) << 52); }
int exponent_of(float value) {
  return static_cast<int>(std::bit_cast<std::uint32_t>(value) >> 23 & 0xff) - 127;
}

void append(Bytes& bytes, std::uint32_t bits, int size) {
  for (int i = 0; i < size; ++i) bytes.push_back(static_cast<std::byte>(bits >> (8 * i)));
}

}  // namespace

std::uint32_t encode(float value, DType dtype) {
  if (dtype == DType::kFloat32) return std::bit_cast<std::uint32_t>(value);
  const Format format = format_of(dtype);
  const std::uint32_t sign = std::signbit(value) ? format.sign() : 0;
  if (std::isnan(value)) return format.sign() - 1;
  if (std::isinf(value)) return sign | format.overflow;
  const int exponent = std::max(exponent_of(value), format.lowest_exponent());
  const auto steps = static_cast<std::uint32_t>(
      std::lrint(std::fabs(value) * power_of_two(format.mantissa_bits - exponent)));
  return sign |
         std::min(((exponent - format.lowest_exponent()) << format.mantissa_bits) + steps, format.overflow);
}

float decode(std::uint32_t bits, DType dtype) {
  if (dtype == DType::kFloat32) return std::bit_cast<float>(bits);
  const Format format = format_of(dtype);
  const std::uint32_t magnitude = bits & (format.sign() - 1);
  const float sign = (bits & format.sign()) != 0 ? -1.0F : 1.0F;
  if (magnitude > format.overflow) return std::numeric_limits<float>::quiet_NaN();
  if (magnitude == format.overflow && dtype != DType::kFloat8E4M3) {
    return sign * std::numeric_limits<float>::infinity();
  }
  const int binade = std::max(static_cast<int>(magnitude >> format.mantissa_bits) - 1, 0);
  const std::uint32_t steps = magnitude - (binade << format.mantissa_bits);
  return sign *
         static_cast<float>(steps * power_of_two(binade + format.lowest_exponent() - format.mantissa_bits));
}

Bytes encode_row(std::span<const float> values, DType dtype) {
  const int size = size_of(dtype);
  Bytes bytes(values.size() * size);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint32_t bits = encode(values[i], dtype);
    std::memcpy(&bytes[i * size], &bits, size);
  }
  return bytes;
}

std::vector<float> decode_row(std::span<const std::byte> bytes, DType dtype) {
  const int size = size_of(dtype);
  std::vector<float> values(bytes.size() / size);
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, &bytes[i * size], size);
    values[i] = decode(bits, dtype);
  }
  return values;
}

QuantizedRow quantize_row(std::span<const float> values, Quantize format) {
  QuantizedRow row;
  for (std::size_t start = 0; start < values.size(); start += kScaleGroup) {
    const auto group = values.subspan(start, std::min<std::size_t>(kScaleGroup, values.size() - start));
    float peak = 1e-4F;
    for (const float value : group) peak = std::max(peak, std::fabs(value));
    float scale = peak * (1.0F / kLargestE4M3);
    float factor = kLargestE4M3 / peak;
    if (format != Quantize::kFp8) {
      const auto below = static_cast<float>(power_of_two(exponent_of(scale)));
      scale = below == scale ? scale : 2 * below;
      factor = 1.0F / scale;
    }
    for (const float value : group) append(row.values, encode(value * factor, DType::kFloat8E4M3), 1);
    if (format == Quantize::kFp8Ue8m0) {
      append(row.scales, exponent_of(scale) + 127, 1);
    } else {
      append(row.scales, std::bit_cast<std::uint32_t>(scale), 4);
    }
  }
  row.scales.resize((row.scales.size() + 3) / 4 * 4);
  return row;
}

float Random::value() {
  const auto bits = static_cast<std::uint32_t>(next());
  return std::bit_cast<float>((bits & 0x807fffff) | ((123 + (bits >> 23 & 7)) << 23));
}

}  // namespace moeferry::verify
