/* Calls the C API, rightly and wrongly, on the transport and device given as arguments. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <ucrux.h>

#define EXPECT(condition)                                                                      \
    do {                                                                                       \
        if (!(condition)) {                                                                    \
            fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, ucrux_last_error());   \
            exit(1);                                                                           \
        }                                                                                      \
    } while (0)
#define OK(call) EXPECT((call) == UCRUX_OK)
#define FAILS(call, status, words) EXPECT((call) == (status) && strstr(ucrux_last_error(), words))
#define PROGRESS() EXPECT(ucrux_uct_worker_progress(worker) >= 0)
#define RETRY(call)                                              \
    do {                                                         \
        while ((status = (call)) == UCRUX_ERR_NO_RESOURCE)       \
            PROGRESS();                                          \
        EXPECT(status >= 0);                                     \
    } while (0)
#define COMPLETE(call)                                                           \
    do {                                                                         \
        RETRY(call);                                                             \
        while (ucrux_uct_completion_test(done) == UCRUX_IN_PROGRESS)             \
            PROGRESS();                                                          \
    } while (0)

static const uint32_t ALL_RIGHTS = UCRUX_ACCESS_READ | UCRUX_ACCESS_WRITE | UCRUX_ACCESS_ATOMIC;

struct mail {
    int count;
    char last[32];
};

static void keep(void *arg, const void *data, size_t len)
{
    struct mail *mail = arg;
    mail->count++;
    memcpy(mail->last, data, len < sizeof mail->last ? len : sizeof mail->last);
}

static void keep_active(void *arg, uint64_t source, uint64_t header, const void *data, size_t len)
{
    EXPECT(source != 0 && header == 77);
    keep(arg, data, len);
}

static uint32_t send_one(void *ep, ucrux_status status)
{
    OK(status);
    status = ucrux_uct_am_short(ep, 1, 0, "queued", 7);
    return status == UCRUX_ERR_NO_RESOURCE ? UCRUX_STEP_BLOCKED : UCRUX_STEP_DONE;
}

static void note_end(void *ended, ucrux_uct_ep *ep, ucrux_status cause)
{
    EXPECT(cause == UCRUX_ERR_PEER_CLOSED);
    *(ucrux_uct_ep **)ended = ep;
}

static void take_endpoint(void *place, ucrux_ucp_ep *ep)
{
    *(ucrux_ucp_ep **)place = ep;
}

static void bad_arguments(ucrux_context *context)
{
    const char *bad[] = {"SHM_RING_SIZE=big"};
    struct {
        ucrux_context_params known;
        size_t future;
    } params = {{sizeof params, NULL, 0}, 1};
    ucrux_context *other;
    ucrux_uct_md *md;

    FAILS(ucrux_context_create(&params.known, &other), UCRUX_ERR_UNSUPPORTED, "newer");
    params.future = 0;
    params.known.settings = bad;
    params.known.setting_count = 1;
    FAILS(ucrux_context_create(&params.known, &other), UCRUX_ERR_INVALID_ARGUMENT, "RING_SIZE");
    params.known.size = 0;
    FAILS(ucrux_context_create(&params.known, &other), UCRUX_ERR_INVALID_ARGUMENT, "sizeof");
    params.known.size = sizeof(size_t); /* An older struct, which ends before the settings. */
    OK(ucrux_context_create(&params.known, &other));
    ucrux_context_destroy(other);
    FAILS(ucrux_uct_md_open(NULL, "shm", "memory", &md), UCRUX_ERR_INVALID_ARGUMENT, "`context`");
    FAILS(ucrux_uct_md_open(context, "smh", "memory", &md), UCRUX_ERR_NO_DEVICE, "shm");
    EXPECT(md == NULL);
    EXPECT(ucrux_ucp_worker_progress(NULL) == UCRUX_ERR_INVALID_ARGUMENT);
    EXPECT(strstr(ucrux_status_message(UCRUX_ERR_TIMED_OUT), "in time"));
    ucrux_uct_ep_destroy(NULL);
}

static void transport_layer(ucrux_context *context, const char *transport, const char *device)
{
    ucrux_uct_attributes attributes = {.size = sizeof attributes};
    ucrux_uct_md *md;
    ucrux_uct_worker *worker;
    ucrux_uct_iface *near, *far;
    ucrux_uct_ep *ep, *partner = NULL, *ended = NULL;
    ucrux_uct_region *target, *local;
    ucrux_uct_key *key;
    ucrux_uct_completion *done;
    ucrux_uct_pending *request;
    ucrux_waker *waker;
    ucrux_status status;
    struct mail mail = {0};
    char packed[512], mine[16] = "zero copy", got[16] = "";
    size_t len = 1;
    uint64_t old = 0, sent;

    OK(ucrux_uct_md_open(context, transport, device, &md));
    OK(ucrux_uct_md_query(md, &attributes));
    EXPECT(attributes.size == sizeof attributes && attributes.am.max_short >= 16);
    OK(ucrux_uct_worker_create(context, &worker));
    OK(ucrux_uct_iface_open(worker, md, &near));
    OK(ucrux_uct_iface_open(worker, md, &far));
    OK(ucrux_uct_iface_set_am_handler(far, 1, keep, &mail));
    OK(ucrux_uct_iface_set_error_handler(near, note_end, &ended));
    OK(ucrux_uct_completion_create(NULL, NULL, &done));
    FAILS(ucrux_uct_iface_address(far, packed, &len), UCRUX_ERR_TOO_LONG, "needed");
    if (attributes.capabilities & UCRUX_CAP_CONNECT_TO_IFACE) {
        OK(ucrux_uct_iface_address(far, packed, &len));
        FAILS(ucrux_uct_ep_connect(near, packed, 9, &ep), UCRUX_ERR_INVALID_ADDRESS, "truncated");
        OK(ucrux_uct_ep_connect(near, packed, len, &ep));
    } else {
        OK(ucrux_uct_ep_create(near, &ep));
        OK(ucrux_uct_ep_create(far, &partner));
        len = sizeof packed;
        OK(ucrux_uct_ep_address(ep, packed, &len));
        OK(ucrux_uct_ep_connect_to(partner, packed, len));
        OK(ucrux_uct_ep_address(partner, packed, &len));
        OK(ucrux_uct_ep_connect_to(ep, packed, len));
    }

    OK(ucrux_uct_region_register(md, mine, sizeof mine, 0, &local));
    ucrux_uct_iov piece = {mine, 10, local}, outside = {mine + 8, 9, local};
    FAILS(ucrux_uct_am_short(ep, 32, 0, NULL, 0), UCRUX_ERR_INVALID_ARGUMENT, "32");
    FAILS(ucrux_uct_am_short(ep, 1, 0, NULL, 4), UCRUX_ERR_INVALID_ARGUMENT, "NULL");
    EXPECT(ucrux_uct_am_zcopy(ep, 1, NULL, 0, &outside, 1, done) == UCRUX_ERR_OUT_OF_RANGE);
    RETRY(ucrux_uct_am_bcopy(ep, 1, &piece, 1));
    COMPLETE(ucrux_uct_am_zcopy(ep, 1, "a ", 2, &piece, 1, done));
    while (mail.count < 2)
        PROGRESS();
    EXPECT(strcmp(mail.last, "a zero copy") == 0);

    OK(ucrux_uct_pending_create(send_one, ep, &request));
    do {
        while (ucrux_uct_am_short(ep, 1, 0, "filler", 7) == UCRUX_OK)
            continue;
    } while ((status = ucrux_uct_ep_pending_add(ep, request)) == UCRUX_ERR_BUSY);
    OK(status);
    while (strcmp(mail.last + 8, "queued") != 0)
        PROGRESS();
    OK(ucrux_uct_iface_counter(near, "am_sent", &sent));
    EXPECT(sent == (uint64_t)mail.count);

    len = sizeof packed;
    OK(ucrux_uct_region_allocate(md, 64, ALL_RIGHTS, &target));
    OK(ucrux_uct_region_pack_key(target, packed, &len));
    OK(ucrux_uct_key_unpack(md, packed, len, &key));
    COMPLETE(ucrux_uct_put_zcopy(ep, &piece, 1, key, 0, done));
    OK(ucrux_uct_ep_fence(ep));
    RETRY(ucrux_uct_put_short(ep, "Z", 1, key, 0));
    RETRY(ucrux_uct_put_bcopy(ep, &piece, 1, key, 16));
    RETRY(ucrux_uct_atomic(ep, UCRUX_ATOMIC_ADD, 8, 5, 0, key, 32));
    COMPLETE(ucrux_uct_ep_flush(ep, done));
    EXPECT(strcmp((char *)ucrux_uct_region_start(target) + 16, "zero copy") == 0);
    COMPLETE(ucrux_uct_get_bcopy(ep, got, 10, key, 0, done));
    COMPLETE(ucrux_uct_get_zcopy(ep, &piece, 1, key, 0, done));
    EXPECT(strcmp(got, "Zero copy") == 0 && strcmp(mine, got) == 0);
    COMPLETE(ucrux_uct_atomic_fetch(ep, UCRUX_ATOMIC_COMPARE_SWAP, 8, 9, 5, key, 32, &old, done));
    if (status == UCRUX_IN_PROGRESS)
        OK(ucrux_uct_completion_fetched(done, &old));
    EXPECT(old == 5 && ((uint64_t *)ucrux_uct_region_start(target))[4] == 9);
    FAILS(ucrux_uct_atomic(ep, UCRUX_ATOMIC_ADD, 3, 1, 0, key, 32), UCRUX_ERR_INVALID_ARGUMENT, "4 or 8");

    OK(ucrux_uct_worker_waker(worker, &waker));
    OK(ucrux_waker_wake(waker));
    EXPECT(ucrux_uct_worker_arm(worker) == UCRUX_ERR_BUSY && ucrux_uct_worker_fd(worker) > 2);
    ucrux_uct_iface_destroy(far);
    while (ended != ep)
        PROGRESS();
    EXPECT(ucrux_uct_ep_state(ep) == UCRUX_ERR_PEER_CLOSED);

    /* Parents first, since any order must work. */
    ucrux_uct_md_destroy(md);
    ucrux_uct_worker_destroy(worker);
    ucrux_uct_iface_destroy(near);
    ucrux_uct_ep_destroy(ep);
    ucrux_uct_ep_destroy(partner);
    OK(ucrux_uct_region_destroy(local));
    OK(ucrux_uct_region_destroy(target));
    ucrux_uct_key_destroy(key);
    ucrux_uct_completion_destroy(done);
    ucrux_uct_pending_destroy(request);
    ucrux_waker_destroy(waker);
}

static ucrux_ucp_worker *client, *server;
static ucrux_ucp_sink *queue;

static void progress_both(void)
{
    EXPECT(ucrux_ucp_worker_progress(client) >= 0 && ucrux_ucp_worker_progress(server) >= 0);
}

static ucrux_ucp_completion finish(ucrux_status started)
{
    ucrux_ucp_completion done = {.size = sizeof done};
    OK(started);
    while (ucrux_ucp_sink_pop(queue, &done) == UCRUX_IN_PROGRESS)
        progress_both();
    return done;
}

static void protocol_layer(ucrux_context *context)
{
    ucrux_ucp_context *ucp;
    ucrux_ucp_listener *listener;
    ucrux_ucp_ep *ep, *accepted = NULL;
    ucrux_ucp_claim *claim;
    ucrux_ucp_region *region;
    ucrux_ucp_key *key;
    ucrux_ucp_completion done = {.size = sizeof done};
    ucrux_ucp_params params = {.size = sizeof params, .context = &done};
    ucrux_ucp_page pages[] = {{0, 12, 2}, {2, 8, 4}};
    struct mail mail = {0};
    uint64_t words[4] = {40, 0, 0, 0}, notice = 9;
    char text[4096] = "", got[8] = "";
    size_t len = sizeof text;

    OK(ucrux_ucp_context_create(context, NULL, &ucp));
    OK(ucrux_ucp_worker_create(ucp, NULL, &client));
    OK(ucrux_ucp_worker_create(ucp, NULL, &server));
    OK(ucrux_ucp_sink_create_queue(4, &queue));
    params.sink = queue;
    OK(ucrux_ucp_listener_create(server, "127.0.0.1:0", "pw", 2, NULL, take_endpoint, &accepted, &listener));
    sprintf(text, "127.0.0.1:%d", ucrux_ucp_listener_port(listener));
    OK(ucrux_ucp_ep_connect_socket(client, text, "pw", 2, &ep));
    while (!accepted || ucrux_ucp_ep_state(ep) == UCRUX_IN_PROGRESS)
        progress_both();
    OK(ucrux_ucp_ep_paths(ep, text, &len));
    EXPECT(strstr(text, "shm"));

    params.flags = UCRUX_FLAG_DATA;
    params.data = 123;
    OK(finish(ucrux_ucp_send(ep, 0x15, "truncated", 10, &params)).status);
    params.flags = 0;
    params.ignore = 0xf;
    while (ucrux_ucp_probe(server, 0x10, &params, &done, &claim) == UCRUX_IN_PROGRESS)
        progress_both();
    EXPECT(done.tag == 0x15 && done.source == ucrux_ucp_ep_peer(accepted));
    done = finish(ucrux_ucp_claim_recv(claim, got, 5, &params));
    EXPECT(done.status == UCRUX_ERR_TRUNCATED && done.len == 5 && done.message_len == 10);
    EXPECT(done.data == 123 && done.context == &done && strcmp(got, "trunc") == 0);
    OK(ucrux_ucp_recv(server, 0x20, got, 5, &params));
    EXPECT(finish(ucrux_ucp_cancel(server, &done)).status == UCRUX_ERR_CANCELED);

    OK(ucrux_ucp_set_am_handler(server, 300, keep_active, &mail));
    OK(finish(ucrux_ucp_am_send(ep, 300, 77, "active", 7, &params)).status);
    while (strcmp(mail.last, "active") != 0)
        progress_both();

    len = sizeof text;
    OK(ucrux_ucp_region_register(ucp, words, sizeof words, ALL_RIGHTS, &region));
    OK(ucrux_ucp_region_pack_key(region, text, &len));
    OK(ucrux_ucp_key_unpack(ep, text, len, &key));
    EXPECT(finish(ucrux_ucp_atomic(ep, UCRUX_ATOMIC_ADD, 8, 2, 0, key, 0, &params)).data == 40);
    OK(finish(ucrux_ucp_put_pages(ep, "s\0page", 6, key, pages, 2, &notice, &params)).status);
    EXPECT(finish(ucrux_ucp_recv(server, notice, NULL, 0, &params)).tag == notice);
    OK(finish(ucrux_ucp_get(ep, got, 6, key, 8, &params)).status);
    EXPECT(words[0] == 42 && strcmp(got, "pages") == 0);

    params.region = region;
    OK(ucrux_ucp_recv(server, 0x30, words, 8, &params));
    FAILS(ucrux_ucp_region_destroy(region), UCRUX_ERR_BUSY, "progress");
    OK(finish(ucrux_ucp_inject(ep, 0x30, "injected", 8, NULL)).status);
    OK(ucrux_ucp_region_destroy(region));
    EXPECT(memcmp(words, "injected", 8) == 0);

    ucrux_ucp_key_destroy(key);
    OK(ucrux_ucp_ep_close(ep, NULL));
    OK(ucrux_ucp_ep_close(accepted, NULL));
    ucrux_ucp_listener_destroy(listener);
    ucrux_ucp_worker_destroy(client);
    ucrux_ucp_worker_destroy(server);
    ucrux_ucp_sink_destroy(queue);
    ucrux_ucp_context_destroy(ucp);
}

int main(int argc, char **argv)
{
    const char *settings[] = {"TLS=shm"};
    ucrux_context_params params = {sizeof params, settings, 1};
    ucrux_context *context;

    alarm(120);
    EXPECT(argc == 3);
    OK(ucrux_context_create(&params, &context));
    bad_arguments(context);
    transport_layer(context, argv[1], argv[2]);
    protocol_layer(context);
    ucrux_context_destroy(context);
    return 0;
}
