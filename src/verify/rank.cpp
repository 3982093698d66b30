#include "verify/rank.hpp"

#include <algorithm>
#include <cstdlib>
#include <optional>

namespace moeferry::verify {
namespace {

bool memory_checker_wants_exact_buffers() {
#ifdef __SANITIZE_ADDRESS__
  return true;
#else
  return std::getenv("MOEFERRY_TEST_EXACT_BUFFERS") != nullptr;
#endif
}

}  // namespace

Rank::Rank(Seat seat) : seat_(std::move(seat)) {
  const int devices = on_gpu() ? std::max(1, cuda_device_count()) : 1;
  neighbours_ = seat_.gpu >= 0 ? seat_.neighbours : (size() + devices - 1) / devices;
  queue_ = make_queue({seat_.device, seat_.gpu >= 0 ? seat_.gpu : index() % devices});
  const bool may_allocate_freely = !on_gpu() || seat_.own_process || size() == 1;
  buffers_ = std::make_unique<Buffers>(*queue_, may_allocate_freely && memory_checker_wants_exact_buffers());
  meet();
}

int Rank::fit_sms(int wanted) const {
  // One SM stays free for the fills and copies of a rank that has not reached the call.
  return on_gpu() ? std::clamp((queue_->processors() - 1) / neighbours_, 1, wanted) : wanted;
}

Buffers& Rank::buffers() { return *buffers_; }

void Rank::quietly(const std::function<void()>& work) {
  queue_->synchronize();
  meet();
  work();
  meet();
}

void Rank::with_exchange(Options options, const std::function<void(Exchange&)>& body) {
  options.device = queue_->device();
  if (std::getenv("MOEFERRY_TIMEOUT") == nullptr) options.timeout = on_gpu() ? kGpuTimeout : kCpuTimeout;
  std::optional<Exchange> exchange;
  quietly([&] { exchange.emplace(seat_.group, options); });
  body(*exchange);
  exchange->check();
  quietly([&] {
    exchange->close();
    exchange.reset();
  });
}

void Rank::with_graph(const std::function<void()>& work,
                      const std::function<void(const std::function<void()>&)>& body) {
  std::function<void()> replay;
  quietly([&] { replay = queue_->capture(work); });
  body(replay);
  quietly([&] { replay = {}; });
}

}  // namespace moeferry::verify
