// Between slots and the named members of the public `Parameter` and `StateSpec`.
#pragma once

#include "optim/state/slots.h"
#include "optimcore/step.h"

namespace optimcore::detail {

/// The member for any slot but the count, or null if `holder` has no room for it.
template <class Holder>
auto* member_for(Holder& holder, const StateSlot& slot) {
  const auto among = [&](auto& members) {
    return slot.number < std::ssize(members) ? &members[slot.number] : nullptr;
  };
  return slot.role == Role::master      ? &holder.master
         : slot.role == Role::average   ? &holder.ema
         : slot.role == Role::moment    ? among(holder.moments)
         : slot.role == Role::scales    ? among(holder.scales)
         : slot.role == Role::statistic ? among(holder.scalars)
                                        : nullptr;
}

/// Sets that member. The count is left to the caller.
template <class Holder, class Value>
void set_member(Holder& holder, const StateSlot& slot, const Value& value) {
  if (slot.role == Role::statistic) holder.scalars.resize(slot.number + 1);
  if (auto* member = member_for(holder, slot)) *member = value;
}

}  // namespace optimcore::detail
