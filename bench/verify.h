#pragma once

#include "case_list.h"

namespace bench {

// Runs `call`, which the case's builder made in `workload`, and throws unless it is right.
//
// The CPU back end, which the test suite holds to float64 references, repeats the last rows. They
// must match those of the full-size run, and outputs that sum over rows must match a run of the
// same few rows on the measured machine.
void verify(const Workload& workload, const Work& call, const Case& of, Machine& host);

}  // namespace bench
