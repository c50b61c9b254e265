/* Verifies MPI point-to-point calls, wildcards and collectives on two or more ranks. */

#include "mpi_common.h"

enum { LONGEST = 300000, BURST = 200 };

/* Lengths in ints: empty, injected, in fragments, and by rendezvous. */
static const int lengths[] = {0, 1, 1024, 1025, 5000, LONGEST};
enum { LENGTHS = sizeof lengths / sizeof *lengths };

static int out[LONGEST], in[LONGEST];

static void fill(int count, int seed) {
    for (int i = 0; i < count; i++) {
        out[i] = seed * 7919 + i;
        in[i] = -1;
    }
}

static void verify(const int *data, int count, int seed) {
    for (int i = 0; i < count; i++)
        CHECK(data[i] == seed * 7919 + i);
}

static void verify_status(MPI_Status *status, int source, int tag, int count) {
    int received;
    MPI_Get_count(status, MPI_INT, &received);
    CHECK(status->MPI_SOURCE == source && status->MPI_TAG == tag && received == count);
}

static void every_pair_exchanges_every_length(void) {
    for (int shift = 0; shift < size; shift++) {
        int to = (rank + shift) % size, from = (rank + size - shift) % size;
        for (int tag = 0; tag < LENGTHS; tag++) {
            MPI_Status status;
            fill(lengths[tag], rank + tag);
            MPI_Sendrecv(out, lengths[tag], MPI_INT, to, tag, in, LONGEST, MPI_INT, from, tag,
                         WORLD, &status);
            verify_status(&status, from, tag, lengths[tag]);
            verify(in, lengths[tag], from + tag);
        }
    }
}

static void a_synchronous_send_waits_for_its_receive(void) {
    MPI_Request request;
    int done, value = -1;
    MPI_Issend(&rank, 1, MPI_INT, next, 1, WORLD, &request);
    MPI_Barrier(WORLD);
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    CHECK(!done);
    MPI_Barrier(WORLD);
    MPI_Recv(&value, 1, MPI_INT, previous, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(value == previous);
}

static void wildcards_keep_each_senders_order(void) {
    int *seen = calloc(size, sizeof *seen);
    for (int tag = 0; rank != 0 && tag < BURST; tag++)
        MPI_Send(&rank, 1, MPI_INT, 0, tag, WORLD);
    for (int i = 0; rank == 0 && i < BURST * (size - 1); i++) {
        MPI_Status status;
        int sender;
        MPI_Recv(&sender, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK(sender > 0 && sender < size);
        verify_status(&status, sender, seen[sender]++, 1);
    }
    free(seen);
}

static void probes_find_and_claim_messages(void) {
    for (int tag = 0; tag < LENGTHS; tag++) {
        MPI_Request request;
        MPI_Message message;
        MPI_Status status;
        fill(lengths[tag], rank);
        MPI_Isend(out, lengths[tag], MPI_INT, next, tag, WORLD, &request);
        MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        verify_status(&status, previous, tag, lengths[tag]);
        MPI_Mprobe(previous, tag, WORLD, &message, &status);
        MPI_Mrecv(in, LONGEST, MPI_INT, &message, &status);
        verify(in, lengths[tag], previous);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
}

static void a_short_buffer_is_an_error(void) {
    MPI_Request request;
    int class;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Isend(out, 8, MPI_INT, next, 1, WORLD, &request);
    MPI_Error_class(MPI_Recv(in, 4, MPI_INT, previous, 1, WORLD, MPI_STATUS_IGNORE), &class);
    CHECK(class == MPI_ERR_TRUNCATE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void collectives_give_the_right_values(void) {
    for (int i = 0; i < LENGTHS; i++) {
        int count = lengths[i], root = i % size, share = count / size;
        fill(count, rank);
        MPI_Allreduce(out, in, count, MPI_INT, MPI_SUM, WORLD);
        for (int j = 0; j < count; j++)
            CHECK(in[j] == 7919 * size * (size - 1) / 2 + size * j);
        MPI_Allgather(out, share, MPI_INT, in, share, MPI_INT, WORLD);
        for (int from = 0; from < size; from++)
            verify(in + from * share, share, from);
        MPI_Alltoall(out, share, MPI_INT, in, share, MPI_INT, WORLD);
        for (int j = 0; j < share * size; j++)
            CHECK(in[j] == j / share * 7919 + rank * share + j % share);
        MPI_Bcast(out, count, MPI_INT, root, WORLD);
        verify(out, count, root);
    }
}

static void communicators_are_separate(void) {
    MPI_Comm half;
    int sum, expected = 0;
    MPI_Comm_split(WORLD, rank % 2, rank, &half);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, half);
    for (int member = rank % 2; member < size; member += 2)
        expected += member;
    CHECK(sum == expected);
    MPI_Comm_free(&half);
}

int main(void) {
    void (*const checks[])(void) = {
        every_pair_exchanges_every_length, a_synchronous_send_waits_for_its_receive,
        wildcards_keep_each_senders_order, probes_find_and_claim_messages,
        a_short_buffer_is_an_error,        collectives_give_the_right_values,
        communicators_are_separate,
    };
    start();
    for (size_t i = 0; i < sizeof checks / sizeof *checks; i++) {
        checks[i]();
        MPI_Barrier(WORLD);
    }
    return finish();
}
