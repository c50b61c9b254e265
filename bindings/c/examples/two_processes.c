/* Two processes exchange a tagged message, and then one writes into the other's memory. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <ucrux.h>

enum { TAG_KEY = 1, TAG_WRITTEN = 2 };

static ucrux_ucp_worker *worker;
static ucrux_ucp_sink *queue;

static void check(ucrux_status status)
{
    if (status < 0) {
        fprintf(stderr, "error: %s\n", ucrux_last_error());
        exit(1);
    }
}

/* Given the status of starting an operation, sleeps until it completes. */
static ucrux_ucp_completion finish(ucrux_status started)
{
    ucrux_ucp_completion done = {.size = sizeof done};

    check(started);
    while (ucrux_ucp_sink_pop(queue, &done) == UCRUX_IN_PROGRESS)
        if (ucrux_ucp_worker_progress(worker) == 0)
            check(ucrux_ucp_worker_wait(worker, -1));
    if (done.status < 0) {
        fprintf(stderr, "error: %s\n", ucrux_status_message(done.status));
        exit(1);
    }
    return done;
}

/* Addresses travel by any means: here, a socket pair. */
static ucrux_ucp_ep *connect_over(int link)
{
    char address[4096];
    size_t len = sizeof address;
    ssize_t received;
    ucrux_ucp_ep *ep;

    check(ucrux_ucp_worker_address(worker, address, &len));
    if (write(link, address, len) < 0 || (received = read(link, address, sizeof address)) <= 0)
        exit(1);
    check(ucrux_ucp_ep_connect(worker, address, (size_t)received, NULL, &ep));
    return ep;
}

static void serve(ucrux_ucp_context *ucp, ucrux_ucp_ep *ep, const ucrux_ucp_params *params)
{
    char key[4096];
    size_t len = sizeof key;
    ucrux_ucp_region *region;

    check(ucrux_ucp_region_allocate(ucp, 64, UCRUX_ACCESS_WRITE, &region));
    check(ucrux_ucp_region_pack_key(region, key, &len));
    finish(ucrux_ucp_send(ep, TAG_KEY, key, len, params));
    finish(ucrux_ucp_recv(worker, TAG_WRITTEN, NULL, 0, params));
    printf("the client wrote: %.63s\n", (const char *)ucrux_ucp_region_start(region));
    check(ucrux_ucp_region_destroy(region));
}

static void write_to_server(ucrux_ucp_ep *ep, const ucrux_ucp_params *params)
{
    static const char greeting[] = "hello from C";
    char packed[4096];
    size_t len = finish(ucrux_ucp_recv(worker, TAG_KEY, packed, sizeof packed, params)).len;
    ucrux_ucp_key *key;

    check(ucrux_ucp_key_unpack(ep, packed, len, &key));
    finish(ucrux_ucp_put(ep, greeting, sizeof greeting, key, 0, params));
    check(ucrux_ucp_ep_fence(ep));
    finish(ucrux_ucp_send(ep, TAG_WRITTEN, NULL, 0, params));
    ucrux_ucp_key_destroy(key);
}

int main(void)
{
    const char *settings[] = {"TLS=shm"};
    ucrux_context_params setup = {.size = sizeof setup, .settings = settings, .setting_count = 1};
    ucrux_ucp_params params = {.size = sizeof params};
    ucrux_context *context;
    ucrux_ucp_context *ucp;
    ucrux_ucp_ep *ep;
    int links[2], client_status = 0;
    pid_t client;

    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, links) < 0 || (client = fork()) < 0)
        return 1;
    close(links[client != 0]);

    check(ucrux_context_create(&setup, &context));
    check(ucrux_ucp_context_create(context, NULL, &ucp));
    check(ucrux_ucp_worker_create(ucp, NULL, &worker));
    check(ucrux_ucp_sink_create_queue(16, &queue));
    ep = connect_over(links[client == 0]);
    params.sink = queue;
    params.source = ucrux_ucp_ep_peer(ep); /* So that a receive fails if the peer dies. */

    if (client != 0)
        serve(ucp, ep, &params);
    else
        write_to_server(ep, &params);

    finish(ucrux_ucp_ep_close(ep, &params));
    ucrux_ucp_sink_destroy(queue);
    ucrux_ucp_worker_destroy(worker);
    ucrux_ucp_context_destroy(ucp);
    ucrux_context_destroy(context);
    if (client != 0)
        waitpid(client, &client_status, 0);
    return client_status != 0;
}
