// The arguments of attention that appends to a paged cache itself. Python mirrors this struct with ctypes.
#pragma once

#include <gpt2block.h>

// Without `past` nothing is appended. With it, the new tokens are written behind each row's, and the queries sit there.
struct AppendingPagedArgs {
  PagedAttentionArgs paged;
  HeadsView new_k, new_v;
  const int32_t* past;
  int32_t splits;  // for one token: how many shares the average row's keys are cut into, or 0 to fill the card
};
