/* What many processes on one host cost. `compare` builds and runs it.
 *
 *   ranks all-to-all RANKS BYTES
 *     Every rank connects to every other and sends it a word. Then they exchange BYTES with each other
 *     a few times, unless that is 0. Every byte is checked. It prints the seconds of the first step and of
 *     one exchange, the most descriptors of a rank, and the MiB by which the host's shared memory grew.
 *   ranks visits COUNT
 *     One rank connects to another, sends a word and closes, COUNT times, while both poll. It prints the
 *     microseconds of processor time that each visit costs the visitor.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "layer.h"

enum { EXCHANGES = 3, TIMEOUT_S = 300 };

static struct {
    atomic_int arrivals, most_descriptors;
    struct address addresses[];
} *board;
static int rank, ranks;
static long shared_before;

static double seconds(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static long shared_kib(void)
{
    FILE *file = fopen("/proc/meminfo", "r");
    char line[128];
    long kib = 0;
    while (fgets(line, sizeof line, file) && sscanf(line, "Shmem: %ld", &kib) != 1) {}
    fclose(file);
    return kib;
}

static int descriptors(void)
{
    DIR *directory = opendir("/proc/self/fd");
    int count = -3; /* The two dots, and the directory itself. */
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

/* As an MPI does when it has more ranks than cores. */
static void progress_or_yield(void)
{
    if (!progress())
        sched_yield();
}

static void barrier(void)
{
    static int passed;
    passed++;
    for (board->arrivals++; board->arrivals < passed * ranks;)
        progress_or_yield();
}

static uint64_t word_of(uint64_t round, int from, int to, size_t index)
{
    return (round << 60 | (uint64_t)from << 44 | (uint64_t)to << 28) + index;
}

static void exchange(endpoint *peers, uint64_t round, size_t words, uint64_t *buffer)
{
    uint64_t *out = buffer, *in = buffer + ranks * words;
    for (int step = 1; step < ranks; step++) {
        int to = (rank + step) % ranks, from = (rank + ranks - step) % ranks;
        for (size_t index = 0; index < words; index++)
            out[to * words + index] = word_of(round, rank, to, index);
        if (!peers[to])
            peers[to] = connect_to(&board->addresses[to]);
        start_receive(round << 32 | from, &in[from * words], words * 8);
        start_send(peers[to], round << 32 | rank, &out[to * words], words * 8);
    }
    while (open_operations)
        progress_or_yield();
    for (int from = 0; from < ranks; from++)
        for (size_t index = 0; from != rank && index < words; index++)
            CHECK(in[from * words + index] == word_of(round, from, rank, index));
    barrier();
}

static void all_to_all(size_t bytes)
{
    endpoint *peers = calloc(ranks, sizeof *peers);
    size_t size = 2 * ranks * (bytes + 8);
    uint64_t *buffer = memset(malloc(size), 0xff, size);
    barrier();

    double start = seconds(CLOCK_MONOTONIC);
    exchange(peers, 0, 1, buffer);
    double connected = seconds(CLOCK_MONOTONIC);
    for (int round = 1; bytes && round <= EXCHANGES; round++)
        exchange(peers, round, bytes / 8, buffer);
    double each = (seconds(CLOCK_MONOTONIC) - connected) / EXCHANGES;
    double shared_mib = rank == 0 ? (shared_kib() - shared_before) / 1024.0 : 0;

    for (int own = descriptors(), most = 0; most < own;)
        if (atomic_compare_exchange_weak(&board->most_descriptors, &most, own))
            break;
    barrier();
    if (rank == 0)
        printf("%.2f %.2f %d %.0f\n", connected - start, each, board->most_descriptors, shared_mib);
}

static void visits(int count)
{
    double start = seconds(CLOCK_PROCESS_CPUTIME_ID);
    for (uint64_t visit = 0, word; visit < (uint64_t)count; visit++) {
        endpoint peer = rank == 0 ? connect_to(&board->addresses[1]) : NULL;
        peer ? start_send(peer, 0, &visit, 8) : start_receive(0, &word, 8);
        if (peer)
            start_close(peer);
        while (open_operations)
            progress();
        CHECK(peer || word == visit);
    }
    if (rank == 0)
        printf("%.1f\n", (seconds(CLOCK_PROCESS_CPUTIME_ID) - start) * 1e6 / count);
    barrier();
}

int main(int argc, char **argv)
{
    int is_visits = argc == 3 && strcmp(argv[1], "visits") == 0;
    if (!(is_visits || (argc == 4 && strcmp(argv[1], "all-to-all") == 0)) || atoi(argv[2]) < 2) {
        fprintf(stderr, "usage: ranks all-to-all RANKS BYTES | ranks visits COUNT\n");
        return 2;
    }
    ranks = is_visits ? 2 : atoi(argv[2]);
    size_t size = sizeof *board + ranks * sizeof *board->addresses;
    board = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    CHECK(board != MAP_FAILED);
    shared_before = shared_kib();
    for (rank = 0; rank < ranks; rank++) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (child > 0)
            continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        open_worker(&board->addresses[rank]);
        barrier();
        is_visits ? visits(atoi(argv[2])) : all_to_all(atol(argv[3]));
        close_worker();
        return 0;
    }
    alarm(TIMEOUT_S);
    for (int status; wait(&status) > 0;)
        CHECK(status == 0);
    return 0;
}
