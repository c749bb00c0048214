// The parameter of read.cu, as src/read.rs declares it.
#pragma once

struct alignas(16) Vector {
  unsigned words[4];
};

struct Read {
  const Vector* data;
  unsigned long long vectors;
  unsigned* checksums;  // One for each thread of the grid.
  unsigned long long wants_checksums;
};
