// These kernels are built again for compute_80, which rounds two floats to bf16 in one instruction.
#include "../../kernels/entry/rotate_and_append.h"
