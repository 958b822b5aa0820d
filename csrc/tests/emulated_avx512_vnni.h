// SIMDe has VNNI too.
#pragma once

#include "emulated_avx512.h"
