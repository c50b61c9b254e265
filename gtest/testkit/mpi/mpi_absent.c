/* Two ranks, of which one has stopped calling MPI or has finalized. They tell each other where they
 * are through a file, which the argument names. */

#include "mpi_steps.h"

static char bytes[1 << 20];

int main(int argc, char **argv) {
    const int lengths[] = {4097, 8192, 32768, 100000, sizeof bytes};
    MPI_Request standing, sent;
    MPI_Status status;
    int steps = 0, flag;
    share_steps(argv[argc - 1]);
    start();

    /* A send ends without another call by the rank that has received it. */
    for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
        MPI_Barrier(WORLD);
        if (rank == 0) {
            usleep(20000);
            MPI_Send(bytes, lengths[i], MPI_BYTE, 1, 0, WORLD);
            *step = ++steps;
        } else {
            MPI_Recv(bytes, lengths[i], MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
            await_step(++steps);
        }
    }

    /* That rank may finalize, which fails neither the send nor a receive that names it. */
    if (rank == 1) {
        MPI_Recv(bytes, 8192, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        finish();
        *step = ++steps;
        return 0;
    }
    MPI_Irecv(&flag, 1, MPI_INT, 1, 0, WORLD, &standing);
    MPI_Isend(bytes, 8192, MPI_BYTE, 1, 0, WORLD, &sent);
    await_step(++steps);
    MPI_Wait(&sent, MPI_STATUS_IGNORE);
    for (int i = 0; i < 200; i++) {
        usleep(1000);
        MPI_Test(&standing, &flag, MPI_STATUS_IGNORE);
        CHECK(!flag);
    }
    MPI_Cancel(&standing);
    MPI_Wait(&standing, &status);
    MPI_Test_cancelled(&status, &flag);
    CHECK(flag);
    return finish();
}
