// For self-test: launches one threadgroup of a kernel of planted.metal, and prints `out[0]` or the fault.
// Usage: launch LIBRARY KERNEL MODE [THREADS [BINDINGS [PARAMETER_BYTES]]]

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime.h"

using stand_in::Binding;

int main(int argc, char **argv) {
    const auto number = [&](int i, unsigned otherwise) { return i < argc ? unsigned(atoi(argv[i])) : otherwise; };
    void *library = dlopen(argv[1], RTLD_NOW);
    if (library == nullptr) {
        puts(dlerror());
        return 1;
    }
    const auto launch = reinterpret_cast<const char *(*)(const char *, unsigned, unsigned, const Binding *, unsigned long)>(
        dlsym(library, "stand_in_launch"));

    // Only half of each array is bound, so that an overrun does not land in another binding.
    alignas(16) unsigned out[128] = {}, in[128], mode = number(3, 0);
    for (unsigned i = 0; i < 128; i++) {
        in[i] = i;
    }
    const Binding bindings[] = {{&mode, number(6, 4), 0}, {out, 256, 1}, {in, 256, 0}, {in, 256, 0}};
    const char *message = launch(argv[2], 1, number(4, 64), bindings, number(5, 3));
    message != nullptr ? puts(message) : printf("out %u.\n", out[0]);
}
