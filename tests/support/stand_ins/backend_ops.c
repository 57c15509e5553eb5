/* A stand-in for test-backend-ops, which knows only the operation ADD. Its lines are written, not captured. */
#include "common.h"

int main(int argc, char **argv) {
    (void)argc;
    int total = !strcmp(option(argv, "-o", "-o", "ADD"), "ADD");
    int failed = total && !strcmp(setting("STAND_IN_ARITHMETIC", "right"), "wrong");
    if (total) printf("  ADD(type=f32,ne=[1,1,8,1],nr=[1,1,1,1],nf=1): %s\n", failed ? "FAIL" : "OK");
    printf("  %d/%d tests passed\n", total - failed, total);
    printf("  Backend %s: %s\n", option(argv, "-b", "-b", "CPU"), failed || !total ? "FAIL" : "OK");
    return failed || !total;
}
