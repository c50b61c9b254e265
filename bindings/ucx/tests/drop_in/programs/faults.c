/* Threads that share workers and sleep on them, a forked child, and a peer that is killed. */

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pair.h"

enum { THREADS = 3, ROUNDS = 300, LONG = 1 << 20 };

static const ucp_params_t PARAMETERS = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                        .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
static atomic_int is_stopped;

static void *drive(void *worker) {
    while (!is_stopped)
        if (!ucp_worker_progress(worker))
            OK(ucp_worker_wait(worker));
    return NULL;
}

/* It calls no progress, so a lost wake-up leaves it waiting. */
static void watch(ucs_status_ptr_t request) {
    CHECK(!UCS_PTR_IS_ERR(request));
    if (!request)
        return;
    for (time_t end = time(NULL) + 60; ucp_request_check_status(request) == UCS_INPROGRESS; usleep(50))
        CHECK(time(NULL) < end);
    OK(ucp_request_check_status(request));
    ucp_request_free(request);
}

static void *post(void *tag) {
    char *sent = malloc(LONG), *landed = malloc(LONG);
    for (int round = 0; round < ROUNDS; round++) {
        size_t len = round % 50 ? 8 : LONG;
        sent[len - 1] = round;
        void *send = ucp_tag_send_nbx(out, sent, len, (uintptr_t)tag, PLAIN);
        watch(ucp_tag_recv_nbx(far, landed, len, (uintptr_t)tag, ALL, PLAIN));
        watch(send);
        CHECK(landed[len - 1] == (char)round);
    }
    free(sent), free(landed);
    return NULL;
}

static void threads_share_workers(void) {
    pthread_t drivers[2], posters[THREADS];
    CHECK(!pthread_create(&drivers[0], NULL, drive, near) && !pthread_create(&drivers[1], NULL, drive, far));
    for (uintptr_t i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&posters[i], NULL, post, (void *)i));
    for (int i = 0; i < THREADS; i++)
        pthread_join(posters[i], NULL);
    is_stopped = 1;
    OK(ucp_worker_signal(near));
    OK(ucp_worker_signal(far));
    pthread_join(drivers[0], NULL), pthread_join(drivers[1], NULL);
}

static void on_error(void *end, ucp_ep_h, ucs_status_t status) {
    *(ucs_status_t *)end = status;
}

static void serve_until_killed(int parent) {
    ucp_worker_h worker;
    ucp_address_t *address;
    size_t len;
    alarm(60);
    OK(ucp_init(&PARAMETERS, NULL, &context));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){.field_mask = 0}, &worker));
    OK(ucp_worker_get_address(worker, &address, &len));
    CHECK(write(parent, address, len) > 0);
    is_stopped = 0;
    drive(worker);
}

static void a_forked_peer_is_killed(void) {
    static char address[4096], bytes[LONG];
    int ends[2];
    CHECK(!pipe(ends));
    pid_t child = fork();
    if (!child)
        serve_until_killed(ends[1]);
    CHECK(read(ends[0], address, sizeof address) > 0);
    ucs_status_t end = UCS_OK;
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .address = (void *)address, .err_handler = {on_error, &end}};
    ucp_ep_h doomed;
    OK(ucp_ep_create(near, &params, &doomed));
    OK(await(ucp_tag_send_nbx(doomed, bytes, 8, 1, PLAIN)));
    OK(await(ucp_ep_flush_nbx(doomed, PLAIN)));
    void *unmatched = ucp_tag_send_nbx(doomed, bytes, LONG, 1, PLAIN);
    CHECK(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
    CHECK(await(unmatched) != UCS_OK);
    UNTIL(end != UCS_OK);
    OK(await(ucp_ep_close_nbx(doomed, PARAMS(FIELD(FLAGS), .flags = UCP_EP_CLOSE_FLAG_FORCE))));

    OK(await(ucp_tag_send_nbx(out, "alive", 6, 9, PLAIN)));
    OK(await(ucp_tag_recv_nbx(far, bytes, 6, 9, ALL, PLAIN)));
    CHECK(bytes[0] == 'a');
}

static void exchange(ucp_ep_h from, ucp_worker_h to) {
    char byte = 0;
    OK(await(ucp_tag_send_nbx(from, "x", 1, 7, PLAIN)));
    OK(await(ucp_tag_recv_nbx(to, &byte, 1, 7, ALL, PLAIN)));
    CHECK(byte == 'x');
}

static void a_forced_close_spares_the_endpoint_back(void) {
    ucp_ep_h there = connect_to(near, far, NULL), here = connect_to(far, near, NULL);
#if UCP_API_MINOR >= 14
    ucp_transport_entry_t entry = {0};
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {&entry, 1, sizeof entry}};
    OK(ucp_ep_query(there, &attr));
    CHECK(attr.transports.num_entries == 1 && entry.transport_name);
#endif
    exchange(there, far), exchange(here, near);
    OK(await(ucp_ep_close_nbx(there, PARAMS(FIELD(FLAGS), .flags = UCP_EP_CLOSE_FLAG_FORCE))));
    for (int round = 0; round < 100; round++)
        exchange(here, near);
    OK(await(ucp_ep_close_nbx(here, PLAIN)));
}

/* As two MPI ranks finalize: the one that has closed first makes no more calls. */
static void a_close_needs_nothing_of_a_peer_that_has_closed(void) {
    static char bytes[LONG];
    ucp_request_free(ucp_tag_send_nbx(out, bytes, LONG, 8, PLAIN));
    ucp_request_free(ucp_tag_send_nbx(back, bytes, LONG, 8, PLAIN));
    OK(await(ucp_ep_close_nbx(out, PLAIN)));
    void *request = ucp_ep_close_nbx(back, PLAIN);
    for (time_t end = time(NULL) + 20; request && ucp_request_check_status(request) == UCS_INPROGRESS;) {
        CHECK(time(NULL) < end);
        ucp_worker_progress(far);
    }
    OK(await(request));
}

int main(void) {
    open_pair(&PARAMETERS, UCS_THREAD_MODE_MULTI);
    threads_share_workers();
    a_forked_peer_is_killed();
    a_forced_close_spares_the_endpoint_back();
    a_close_needs_nothing_of_a_peer_that_has_closed();
    puts("all checks passed");
}
