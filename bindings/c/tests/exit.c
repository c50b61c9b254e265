/* Exits with an open worker. Its argument says what else happens first. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <ucrux.h>
#include <unistd.h>

static void check(ucrux_status status)
{
    if (status < 0)
        abort();
}

static ucrux_ucp_worker *worker;

static void close_worker(void)
{
    ucrux_ucp_worker_destroy(worker);
}

static void *idle(void *unused)
{
    for (;;)
        pause();
    return unused;
}

int main(int count, char **arguments)
{
    ucrux_context *context;
    ucrux_ucp_context *ucp;
    pthread_t thread;
    static char room[16];

    if (count != 2)
        return 2;
    /* Handlers run in reverse, so this one follows the library's. */
    if (strcmp(arguments[1], "handler") == 0)
        atexit(close_worker);
    check(ucrux_context_create(NULL, &context));
    check(ucrux_ucp_context_create(context, NULL, &ucp));
    check(ucrux_ucp_worker_create(ucp, NULL, &worker));
    check(ucrux_ucp_recv(worker, 0x2a, room, sizeof room, NULL));

    if (strcmp(arguments[1], "thread") == 0) {
        if (pthread_create(&thread, NULL, idle, NULL) != 0)
            abort();
        /* A worker publishes its report before its first sleep. */
        while (ucrux_ucp_worker_arm(worker) != UCRUX_OK)
            check(ucrux_ucp_worker_progress(worker));
    } else if (strcmp(arguments[1], "fork") == 0) {
        if (fork() != 0)
            wait(NULL);
    } else if (strcmp(arguments[1], "close") == 0) {
        close_worker();
    }
    exit(0);
}
