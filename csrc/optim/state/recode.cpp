#include "optim/state/recode.h"

#include "core/aliasing.h"
#include "core/executor.h"
#include "optim/state/recode_kernel.h"

namespace optimcore::detail {

void recode(const EncodedTensor& source, const EncodedTensor& target, bool square,
            const Context& context) {
  Checker check("recode", context);
  check.valid({"source"}, source.values);
  check.valid({"target"}, target.values);
  check.shape({"source"}, source.values, target.values.shape);
  if (target.values.size() == 0) return;
  const AxisOrder order(source.scales ? source.values : target.values);
  const auto scales_of = [&](const char* name, const EncodedTensor& side) -> std::uint16_t* {
    if (!side.scales) {
      check.floating({name}, side.values);
      check.dtype({name}, side.values,
                  size_of(side.values.dtype) == 2 ? side.values.dtype : DType::float32);
      return nullptr;
    }
    using E = BlockInt8Encoding;
    check.dtype({name}, side.values, E::kDType);
    check.like({name, Name::kWhole, "scales"}, *side.scales,
               {ceil_div(side.values.size(), E::kBlock)}, E::kScaleDType);
    if (!order.is_contiguous(side.values) || !is_row_major(*side.scales))
      check.fail({name}, "is int8, so it and its scales must be dense");
    return static_cast<std::uint16_t*>(side.scales->data);
  };
  const Recode kernel{{}, scales_of("target", target), scales_of("source", source), square};
  AliasCheck aliasing(check, 2);
  aliasing.read({"source"}, source.values);
  aliasing.write({"target"}, target.values);
  if (target.scales) aliasing.write({"target", Name::kWhole, "scales"}, *target.scales);
  aliasing.check_disjoint();

  TensorList<kPair> list;
  list.add({&target.values, &source.values}, order);
  Executor executor(check.device(), context);
  Pass<kPair> pass{};
  executor.plan_map<Recode>(pass, list);
  executor.commit();
  executor.map(kernel, pass, Order::forwards);
}

}  // namespace optimcore::detail
