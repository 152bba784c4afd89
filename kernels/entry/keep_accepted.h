// The entry point of `keep_accepted`. It moves bytes, so one kernel serves every dtype.

#include "../keep_accepted.h"

KERNEL(keep_accepted_moves, KeepAcceptedParams) { keep_accepted(THIS_THREAD, p, memory, table); }
