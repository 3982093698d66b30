// The public functions that end exchanges.

#include <utility>

#include "exchange/state.hpp"
#include "lifecycle/lifecycle.hpp"

namespace moeferry {

Exchange& Exchange::operator=(Exchange&& other) noexcept {
  if (this != &other) {
    if (state_) state_->lifecycle->close_and_log();
    state_ = std::move(other.state_);
  }
  return *this;
}

Exchange::~Exchange() {
  if (state_) state_->lifecycle->close_and_log();
}

void Exchange::close() {
  if (state_) state_->lifecycle->close();
}

void Exchange::abort() noexcept {
  if (state_) Lifecycle::abort({state_->lifecycle});
}

bool Exchange::is_closed() const noexcept { return !state_ || state_->lifecycle->has_ended(); }

void Exchange::attach(const void* resource, std::function<void()> finalize) {
  if (!state_) throw InvalidArgument("the exchange was moved from");
  state_->lifecycle->attach(resource, std::move(finalize));
}

void abort_all(std::span<Exchange* const> exchanges) noexcept {
  std::vector<std::shared_ptr<Lifecycle>> all;
  for (const Exchange* exchange : exchanges) {
    if (exchange != nullptr && exchange->state_) all.push_back(exchange->state_->lifecycle);
  }
  Lifecycle::abort(all);
}

void Group::abort() const noexcept {
  Roster& roster = *state_->roster;
  std::vector<std::shared_ptr<Lifecycle>> all;
  {
    const std::lock_guard lock(roster.mutex);
    ++roster.aborts;
    for (const std::weak_ptr<Lifecycle>& entry : roster.exchanges) {
      if (std::shared_ptr<Lifecycle> lifecycle = entry.lock()) all.push_back(std::move(lifecycle));
    }
  }
  Lifecycle::abort(all);
}

}  // namespace moeferry
