// The one parameter of every probe.
#pragma once

struct ProbeParams {
  const unsigned* input;  // INPUT_WORDS random words
  unsigned* output;       // OUTPUT_WORDS zeroed words
};
