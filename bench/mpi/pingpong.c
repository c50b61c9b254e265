/* An MPI ping-pong between two ranks. For each size in bytes, prints one way's time in nanoseconds. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const double SECONDS = 0.1;

static int rank;

/* Returns how many seconds `count` round trips take. */
static double bounce(char *out, char *in, int size, int count) {
    double start = MPI_Wtime();
    for (int i = 0; i < count; i++) {
        if (rank == 0)
            MPI_Send(out, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(in, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1)
            MPI_Send(out, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
    }
    return MPI_Wtime() - start;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 1; i < argc; i++) {
        int size = atoi(argv[i]), count = size < 65536 ? 1000 : 20;
        char *out = memset(malloc(size + 1), 1, size), *in = memset(malloc(size + 1), 0, size);
        bounce(out, in, size, count);
        count = 1 + count * SECONDS / bounce(out, in, size, count);
        MPI_Bcast(&count, 1, MPI_INT, 0, MPI_COMM_WORLD);
        double seconds = bounce(out, in, size, count);
        if (memcmp(in, out, size) != 0)
            MPI_Abort(MPI_COMM_WORLD, 1);
        if (rank == 0)
            printf("%.1f%c", seconds * 1e9 / count / 2, i + 1 < argc ? ' ' : '\n');
        free(out);
        free(in);
    }
    return MPI_Finalize();
}
