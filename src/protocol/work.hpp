#pragma once

#include <variant>

#include "protocol/common/params.hpp"
#include "protocol/internode/trip.hpp"
#include "protocol/intranode/pass.hpp"

namespace moeferry {

/// The argument of one kernel. Its type selects the overload of run_body() that the kernel runs:
///
///   DispatchParams              intranode/dispatch.hpp
///   CombineParams               intranode/combine.hpp
///   CopyBehindParams            intranode/copy_behind.hpp
///   SumAheadParams              intranode/sum_ahead.hpp
///   SignalledParams             intranode/signalled_combine.hpp
///   ControlParams               common/control.hpp
///   Pipelined<...>              intranode/pipelined_dispatch.hpp, pipelined_combine.hpp
///   InternodeStep<...>          internode/dispatch.hpp, combine.hpp, control.hpp
///   TripStep<...>               internode/trip_dispatch.hpp, trip_combine.hpp, trip_control.hpp
struct Work {
  std::variant<DispatchParams, CombineParams, CopyBehindParams, SumAheadParams, SignalledParams,
               ControlParams, Pipelined<DispatchParams>, Pipelined<CombineParams>,
               InternodeStep<DispatchParams>, InternodeStep<CombineParams>, InternodeStep<ControlParams>,
               TripStep<DispatchParams>, TripStep<CombineParams>, TripStep<ControlParams>>
      params;

  CallBase& base() {
    return std::visit([](CallBase& call) -> CallBase& { return call; }, params);
  }
};

}  // namespace moeferry
