/* Ranks that tell each other where they are without MPI, through a file. */

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "mpi_common.h"

static atomic_int *step;

static void share_steps(const char *file) {
    step = mmap(NULL, sizeof *step, PROT_WRITE, MAP_SHARED, open(file, O_RDWR), 0);
}

static void await_step(int number) {
    for (int tries = 0; *step < number; tries++) {
        CHECK(tries < 20000);
        usleep(1000);
    }
}
