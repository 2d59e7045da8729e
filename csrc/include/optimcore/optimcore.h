// The whole public API.
#pragma once

#include "optimcore/batches.h"
#include "optimcore/clipping.h"
#include "optimcore/context.h"
#include "optimcore/errors.h"
#include "optimcore/group_norm.h"
#include "optimcore/norms.h"
#include "optimcore/optimizer.h"
#include "optimcore/optimizers.h"
#include "optimcore/orthogonalize.h"
#include "optimcore/runtime.h"
#include "optimcore/step.h"
#include "optimcore/tensor.h"
