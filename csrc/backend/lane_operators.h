// The operators that both backends' lanes have. Each defines the two macros used here.
#pragma once

#define OPTIMCORE_LANE_OPERATORS \
  OPTIMCORE_ARITHMETIC(+)        \
  OPTIMCORE_ARITHMETIC(-)        \
  OPTIMCORE_ARITHMETIC(*)        \
  OPTIMCORE_ARITHMETIC(/)        \
  OPTIMCORE_ARITHMETIC(&)        \
  OPTIMCORE_ARITHMETIC(|)        \
  OPTIMCORE_ARITHMETIC(^)        \
  OPTIMCORE_ARITHMETIC(<<)       \
  OPTIMCORE_ARITHMETIC(>>)       \
  OPTIMCORE_COMPARISON(==)       \
  OPTIMCORE_COMPARISON(!=)       \
  OPTIMCORE_COMPARISON(<)        \
  OPTIMCORE_COMPARISON(<=)       \
  OPTIMCORE_COMPARISON(>)
