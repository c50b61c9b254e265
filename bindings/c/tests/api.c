/* Calls the C API, rightly and wrongly, on the transport and device given as arguments. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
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
    EXPECT(cause == UCRUX_ERR_PEER_CLOSED && ucrux_uct_ep_user_data(ep) == ended);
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
    params.known.size = sizeof(size_t) + 4; /* No struct ends inside a pointer. */
    FAILS(ucrux_context_create(&params.known, &other), UCRUX_ERR_INVALID_ARGUMENT, "sizeof");
    EXPECT(strchr(ucrux_version(), '.'));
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
        OK(ucrux_uct_iface_check_reachable(near, packed, len));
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
    OK(ucrux_uct_ep_counter(ep, "pending", &sent));
    EXPECT(ucrux_uct_pending_is_queued(request) && sent == 1);
    while (strcmp(mail.last + 8, "queued") != 0)
        PROGRESS();
    EXPECT(!ucrux_uct_pending_is_queued(request));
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
    COMPLETE(ucrux_uct_get_short(ep, got, 4, key, 21, done));
    if (status == UCRUX_IN_PROGRESS)
        OK(ucrux_uct_completion_reply(done, got, 4));
    EXPECT(strcmp(got, "copy copy") == 0);
    EXPECT(ucrux_uct_get_short(ep, packed, 65, key, 0, done) == UCRUX_ERR_TOO_LONG);
    EXPECT(ucrux_uct_completion_reply(done, packed, 65) == UCRUX_ERR_TOO_LONG);
    ucrux_uct_piece list[] = {{0, 40, 4}};
    int has_lists = (attributes.capabilities & UCRUX_CAP_LISTS) != 0;
    EXPECT(has_lists == (attributes.max_list > 0));
    EXPECT(ucrux_uct_put_list(ep, &piece, key, list, 1, done) == (has_lists ? UCRUX_OK : UCRUX_ERR_UNSUPPORTED));
    EXPECT(ucrux_uct_get_list(ep, &outside, key, list, 1, done) == UCRUX_ERR_OUT_OF_RANGE);
    COMPLETE(ucrux_uct_atomic_fetch(ep, UCRUX_ATOMIC_COMPARE_SWAP, 8, 9, 5, key, 32, &old, done));
    if (status == UCRUX_IN_PROGRESS)
        OK(ucrux_uct_completion_fetched(done, &old));
    EXPECT(old == 5 && ((uint64_t *)ucrux_uct_region_start(target))[4] == 9);
    FAILS(ucrux_uct_atomic(ep, UCRUX_ATOMIC_ADD, 3, 1, 0, key, 32), UCRUX_ERR_INVALID_ARGUMENT, "4 or 8");

    OK(ucrux_uct_worker_waker(worker, &waker));
    OK(ucrux_waker_wake(waker));
    EXPECT(ucrux_uct_worker_arm(worker) == UCRUX_ERR_BUSY && ucrux_uct_worker_fd(worker) > 2);
    OK(ucrux_uct_ep_set_user_data(ep, &ended));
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

static void scatter_lists(ucrux_ucp_ep *ep)
{
    ucrux_ucp_params params = {.size = sizeof params, .sink = queue, .flags = UCRUX_FLAG_IOV};
    char head[3], tail[8];
    ucrux_ucp_iov from[] = {{"scat", 4, NULL}, {NULL, 0, NULL}, {"tered", 6, NULL}};
    ucrux_ucp_iov into[] = {{head, sizeof head, NULL}, {tail, sizeof tail, NULL}};
    ucrux_ucp_iov endless[] = {{head, SIZE_MAX / 2, NULL}, {head, SIZE_MAX / 2, NULL}};

    OK(finish(ucrux_ucp_send(ep, 0x40, from, 3, &params)).status);
    EXPECT(finish(ucrux_ucp_recv(server, 0x40, into, 2, &params)).len == 10);
    EXPECT(memcmp(head, "sca", 3) == 0 && strcmp(tail, "ttered") == 0);
    FAILS(ucrux_ucp_send(ep, 0x40, endless, 2, &params), UCRUX_ERR_INVALID_ARGUMENT, "long");
    FAILS(ucrux_ucp_inject(ep, 0x40, from, 3, &params), UCRUX_ERR_INVALID_ARGUMENT, "scatter");
}

static void multi_receive(ucrux_ucp_ep *ep)
{
    ucrux_ucp_params params = {.size = sizeof params, .sink = queue};
    ucrux_ucp_completion first, last;
    char room[10];

    OK(ucrux_ucp_recv_multi(server, 0x50, room, sizeof room, 4, &params));
    first = finish(ucrux_ucp_inject(ep, 0x50, "one", 4, NULL));
    last = finish(ucrux_ucp_inject(ep, 0x50, "two", 4, NULL));
    EXPECT(first.start == room && first.flags == UCRUX_FLAG_MORE && last.flags == 0);
    EXPECT(strcmp(first.start, "one") == 0 && strcmp(last.start, "two") == 0);
}

static void answering(uint64_t source)
{
    ucrux_ucp_params params = {.size = sizeof params, .sink = queue};
    ucrux_ucp_ep *back;

    OK(ucrux_ucp_ep_of_peer(server, source, &back));
    OK(finish(ucrux_ucp_send(back, 0x60, NULL, 0, &params)).status);
    ucrux_ucp_ep_destroy(back);
    OK(finish(ucrux_ucp_recv(client, 0x60, NULL, 0, &params)).status);
    OK(ucrux_ucp_ep_of_peer(server, UINT64_MAX, &back));
    EXPECT(ucrux_ucp_send(back, 0x60, NULL, 0, &params) < 0);
    FAILS(ucrux_ucp_ep_close(back, NULL), UCRUX_ERR_INVALID_ARGUMENT, "of_peer");
}

/* Every other int of an array, as a generic buffer. */
static ucrux_status pack_even(void *array, size_t offset, void *into, size_t *len)
{
    *len -= *len % sizeof(int);
    for (size_t done = 0; done < *len; done += sizeof(int))
        memcpy((char *)into + done, (char *)array + 2 * (offset + done), sizeof(int));
    return UCRUX_OK;
}

static ucrux_status unpack_even(void *array, size_t offset, const void *data, size_t len)
{
    for (size_t at = offset; at < offset + len; at++)
        ((char *)array)[2 * at - at % sizeof(int)] = ((const char *)data)[at - offset];
    return UCRUX_OK;
}

static ucrux_status refuse_to_pack(void *state, size_t offset, void *into, size_t *len)
{
    EXPECT(!state && offset == 0 && into && *len > 0);
    return UCRUX_ERR_OUT_OF_MEMORY;
}

static void generic_buffers(ucrux_ucp_ep *ep)
{
    enum { COUNT = 50000 };
    static int from[2 * COUNT], into[2 * COUNT];
    ucrux_ucp_params params = {.size = sizeof params, .sink = queue, .flags = UCRUX_FLAG_GENERIC};
    ucrux_ucp_generic source = {sizeof source, from, pack_even, NULL};
    ucrux_ucp_generic target = {sizeof target, into, NULL, unpack_even};
    ucrux_ucp_generic broken = {sizeof broken, NULL, refuse_to_pack, NULL};

    for (int i = 0; i < 2 * COUNT; i++)
        from[i] = i + 1;
    for (size_t count = 5; count <= COUNT; count *= 100) {
        OK(ucrux_ucp_recv(server, 0x70, &target, COUNT * sizeof(int), &params));
        EXPECT(finish(ucrux_ucp_send(ep, 0x70, &source, count * sizeof(int), &params)).status == 0);
        EXPECT(finish(UCRUX_OK).len == count * sizeof(int));
        for (size_t i = 0; i < 2 * COUNT; i++)
            EXPECT(into[i] == (i % 2 == 0 && i < 2 * count ? from[i] : 0));
    }
    EXPECT(finish(ucrux_ucp_send(ep, 0x71, &broken, 8, &params)).status == UCRUX_ERR_OUT_OF_MEMORY);
    FAILS(ucrux_ucp_send(ep, 0x70, NULL, 8, &params), UCRUX_ERR_INVALID_ARGUMENT, "`pack`");
}

static void immediate_completion(ucrux_ucp_ep *ep)
{
    ucrux_ucp_params params = {.size = sizeof params, .sink = queue, .flags = UCRUX_FLAG_IMMEDIATE};
    ucrux_ucp_params plain = {.size = sizeof plain, .sink = queue};
    char text[8];

    OK(ucrux_ucp_send(ep, 0x80, "now", 4, &params));
    FAILS(ucrux_ucp_stream_send(ep, "now", 4, &params), UCRUX_ERR_INVALID_ARGUMENT, "IMMEDIATE");
    EXPECT(finish(ucrux_ucp_recv(server, 0x80, text, sizeof text, &plain)).tag == 0x80);
    params.level = UCRUX_LEVEL_MATCHED;
    EXPECT(ucrux_ucp_send(ep, 0x80, "later", 6, &params) == UCRUX_IN_PROGRESS);
    EXPECT(finish(ucrux_ucp_recv(server, 0x80, NULL, 0, NULL)).len == 6);
}

static char long_header[UCRUX_MAX_AM_HEADER + 1];

static void keep_with_header(void *kept, const ucrux_ucp_am *message)
{
    EXPECT(message->header_len == UCRUX_MAX_AM_HEADER);
    EXPECT(memcmp(message->header, long_header, message->header_len) == 0);
    EXPECT(message->claim ? !message->data : strcmp(message->data, "body") == 0);
    *(ucrux_ucp_am *)kept = *message;
}

static void active_rendezvous(ucrux_ucp_ep *ep)
{
    ucrux_ucp_params params = {.size = sizeof params, .sink = queue};
    ucrux_ucp_am kept = {0};
    char body[8];

    memset(long_header, 'h', sizeof long_header);
    OK(ucrux_ucp_set_am_recv_handler(server, 9, keep_with_header, &kept));
    OK(ucrux_ucp_am_send_with(ep, 9, long_header, UCRUX_MAX_AM_HEADER, "body", 5, NULL));
    while (kept.len == 0)
        progress_both();
    EXPECT(kept.len == 5 && !kept.claim);

    params.flags = UCRUX_FLAG_RENDEZVOUS;
    OK(ucrux_ucp_am_send_with(ep, 9, long_header, UCRUX_MAX_AM_HEADER, "chosen", 7, &params));
    while (!kept.claim)
        progress_both();
    EXPECT(finish(ucrux_ucp_claim_recv(kept.claim, body, kept.len, &params)).len == 7);
    EXPECT(finish(UCRUX_OK).len == 7 && strcmp(body, "chosen") == 0);
    EXPECT(ucrux_ucp_am_send_with(ep, 9, long_header, sizeof long_header, NULL, 0, NULL) ==
           UCRUX_ERR_TOO_LONG);
    OK(ucrux_ucp_set_am_recv_handler(server, 9, NULL, NULL));
}

static void flushing_memory_and_discarding(ucrux_ucp_ep *ep, ucrux_ucp_key *key, const char *target)
{
    static char unreceived[1 << 20];
    ucrux_ucp_params params = {.size = sizeof params, .sink = queue};
    ucrux_ucp_params sending = {.size = sizeof sending, .sink = queue, .context = unreceived};
    ucrux_ucp_completion done = {.size = sizeof done};

    OK(ucrux_ucp_send(ep, 0x90, unreceived, sizeof unreceived, &sending));
    OK(ucrux_ucp_put(ep, "e", 1, key, 16, NULL));
    done = finish(ucrux_ucp_ep_flush_memory(ep, &params));
    EXPECT(done.status == UCRUX_OK && !done.context && target[16] == 'e');
    OK(ucrux_ucp_put(ep, "w", 1, key, 16, NULL));
    done = finish(ucrux_ucp_worker_flush_memory(client, &params));
    EXPECT(done.status == UCRUX_OK && !done.context && target[16] == 'w');

    OK(ucrux_ucp_probe(server, 0x90, NULL, &done, NULL));
    EXPECT(finish(ucrux_ucp_discard_from(server, done.source)).context == unreceived);
    EXPECT(ucrux_ucp_probe(server, 0x90, NULL, &done, NULL) == UCRUX_IN_PROGRESS);
    FAILS(ucrux_ucp_discard_from(server, 0), UCRUX_ERR_INVALID_ARGUMENT, "`peer`");
    FAILS(ucrux_ucp_ep_flush_memory(NULL, NULL), UCRUX_ERR_INVALID_ARGUMENT, "`ep`");
}

static void pointing_at(ucrux_ucp_ep *ep, ucrux_ucp_region *region)
{
    ucrux_ucp_key *key;
    char packed[1024];
    size_t len = sizeof packed;
    void *there;

    strcpy(ucrux_ucp_region_start(region), "mapped");
    OK(ucrux_ucp_region_pack_key(region, packed, &len));
    OK(ucrux_ucp_key_unpack(ep, packed, len, &key));
    OK(ucrux_ucp_key_pointer(ep, key, &there));
    EXPECT(strcmp(there, "mapped") == 0);
    ucrux_ucp_key_destroy(key);
    OK(ucrux_ucp_region_destroy(region));
}

static void mapping(ucrux_ucp_context *ucp, ucrux_ucp_ep *ep)
{
    ucrux_ucp_region *region;
    void *place = mmap(NULL, 1 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int file = memfd_create("pool", MFD_ALLOW_SEALING);

    FAILS(ucrux_ucp_region_allocate_at(ucp, place, 100, ALL_RIGHTS, &region), UCRUX_ERR_BUSY, "another address");
    munmap(place, 1 << 20);
    OK(ucrux_ucp_region_allocate_at(ucp, place, 100, ALL_RIGHTS, &region));
    EXPECT(ucrux_ucp_region_start(region) == place);
    pointing_at(ep, region);

    EXPECT(ftruncate(file, 200) == 0);
    FAILS(ucrux_ucp_region_register_file(ucp, file, 8, 100, ALL_RIGHTS, &region), UCRUX_ERR_INVALID_ARGUMENT, "F_SEAL_SHRINK");
    EXPECT(fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    OK(ucrux_ucp_region_register_file(ucp, file, 8, 100, ALL_RIGHTS, &region));
    close(file);
    pointing_at(ep, region);
}

static void separate_streams(void)
{
    ucrux_ucp_ep_params separate = {.size = sizeof separate, .flags = UCRUX_EP_SEPARATE};
    ucrux_ucp_params params = {.size = sizeof params, .sink = queue, .flags = UCRUX_FLAG_WAIT_ALL};
    ucrux_ucp_ep *kept, *aborted, *back;
    char address[4096], text[16];
    size_t len = sizeof address;
    uint64_t peer;

    OK(ucrux_ucp_worker_address(server, address, &len));
    OK(ucrux_ucp_ep_connect(client, address, len, &separate, &kept));
    OK(ucrux_ucp_ep_connect(client, address, len, &separate, &aborted));
    OK(finish(ucrux_ucp_stream_send(kept, "str", 3, &params)).status);
    OK(ucrux_ucp_ep_abort(aborted));
    while (ucrux_ucp_stream_poll(server, &peer, 1) == 0)
        progress_both();
    OK(ucrux_ucp_ep_of_peer(server, peer, &back));
    OK(ucrux_ucp_stream_recv(back, text, 7, &params));
    EXPECT(finish(ucrux_ucp_stream_send(kept, "eam", 4, NULL)).len == 7);
    EXPECT(strcmp(text, "stream") == 0);
    OK(ucrux_ucp_stream_recv(back, text, 1, &params));
    EXPECT(finish(ucrux_ucp_ep_close(kept, NULL)).status == UCRUX_ERR_PEER_CLOSED);
    ucrux_ucp_ep_destroy(back);
    ucrux_ucp_ep_destroy(aborted);
}

static void count_offer(void *count, const ucrux_ucp_offer *offer)
{
    EXPECT(offer->features & UCRUX_FEATURE_INTER_PROCESS && strstr(offer->devices, "shm/memory"));
    EXPECT(offer->threading == UCRUX_THREADING_SINGLE);
    ++*(uint32_t *)count;
}

static void hints(ucrux_context *context)
{
    ucrux_ucp_context_params needs = {.size = sizeof needs, .api_version = UCRUX_API_VERSION};
    struct {
        ucrux_ucp_attributes known;
        size_t future;
    } has = {{.size = sizeof has}, 1};
    ucrux_ucp_context *ucp;

    needs.features = UCRUX_FEATURE_TAG | UCRUX_FEATURE_INTER_PROCESS;
    OK(ucrux_ucp_query(context, &needs, count_offer, &needs.offer));
    FAILS(ucrux_ucp_context_create(context, &needs, &ucp), UCRUX_ERR_INVALID_ARGUMENT, "below 1");
    needs.offer = 0;
    OK(ucrux_ucp_context_create(context, &needs, &ucp));
    OK(ucrux_ucp_context_query(ucp, &has.known));
    EXPECT(has.known.features & UCRUX_FEATURE_RMA && has.known.max_inject >= 8 && has.future == 0);
    EXPECT(has.known.threading == UCRUX_THREADING_SINGLE);
    ucrux_ucp_context_destroy(ucp);
    needs.threading = UCRUX_THREADING_MULTIPLE;
    FAILS(ucrux_ucp_query(context, &needs, count_offer, NULL), UCRUX_ERR_UNSUPPORTED, "threading");
    FAILS(ucrux_ucp_context_create(context, &needs, &ucp), UCRUX_ERR_UNSUPPORTED, "threading");
    needs.threading++;
    FAILS(ucrux_ucp_context_create(context, &needs, &ucp), UCRUX_ERR_INVALID_ARGUMENT, "threading");
    needs.threading = UCRUX_THREADING_SINGLE;
    needs.features = UCRUX_FEATURE_INTER_HOST;
    FAILS(ucrux_ucp_context_create(context, &needs, &ucp), UCRUX_ERR_UNSUPPORTED, "INTER_HOST");
    needs.features = 0;
    needs.api_version++;
    EXPECT(ucrux_ucp_context_create(context, &needs, &ucp) == UCRUX_ERR_VERSION_MISMATCH);
}

/* Everything that a callback runs for, which it destroys. */
struct doomed {
    ucrux_ucp_worker *worker;
    ucrux_ucp_ep *ep;
    ucrux_ucp_sink *sink;
    ucrux_uct_worker *uct_worker;
    ucrux_uct_iface *iface;
    ucrux_uct_ep *uct_ep;
    int calls;
};

static void destroy_protocol_layer(void *arg, const ucrux_ucp_completion *done)
{
    struct doomed *all = arg;

    if (all->calls++ == 0) {
        OK(done->status);
        EXPECT(ucrux_ucp_worker_progress(all->worker) == 0);
        ucrux_ucp_ep_destroy(all->ep);
        ucrux_ucp_sink_destroy(all->sink);
        ucrux_ucp_worker_destroy(all->worker);
    } else {
        /* As a program would that posts a new receive for each one that ends. */
        EXPECT(done->status == UCRUX_ERR_CANCELED);
        EXPECT(ucrux_ucp_recv(all->worker, 2, NULL, 0, NULL) == UCRUX_ERR_CLOSED);
        EXPECT(ucrux_ucp_worker_progress(all->worker) == UCRUX_ERR_CLOSED);
    }
}

static void destroy_transport_layer(void *arg, const void *data, size_t len)
{
    struct doomed *all = arg;

    all->calls++;
    ucrux_uct_worker_destroy(all->uct_worker);
    ucrux_uct_iface_destroy(all->iface);
    ucrux_uct_ep_destroy(all->uct_ep);
    EXPECT(len == 12 && strcmp((const char *)data + 8, "bye") == 0);
}

static void destroying_in_callbacks(ucrux_context *context)
{
    ucrux_ucp_context_params synchronous = {.size = sizeof synchronous, .level = UCRUX_LEVEL_MATCHED};
    ucrux_ucp_ep_params lazy = {.size = sizeof lazy, .flags = UCRUX_EP_LAZY};
    ucrux_ucp_params params = {.size = sizeof params};
    struct doomed all = {0};
    ucrux_ucp_context *ucp;
    ucrux_uct_md *md;
    char address[4096];
    size_t len = sizeof address;

    OK(ucrux_ucp_context_create(context, &synchronous, &ucp));
    OK(ucrux_ucp_worker_create(ucp, NULL, &all.worker));
    ucrux_ucp_context_destroy(ucp);
    OK(ucrux_ucp_worker_address(all.worker, address, &len));
    OK(ucrux_ucp_ep_connect(all.worker, address, len, &lazy, &all.ep));
    OK(ucrux_ucp_sink_create_callback(destroy_protocol_layer, &all, &all.sink));
    params.sink = all.sink;
    OK(ucrux_ucp_recv(all.worker, 2, NULL, 0, &params));
    OK(ucrux_ucp_send(all.ep, 1, NULL, 0, &params));
    while (ucrux_ucp_probe(all.worker, 1, NULL, &(ucrux_ucp_completion){.size = 8}, NULL) != UCRUX_OK)
        EXPECT(ucrux_ucp_worker_progress(all.worker) >= 0 && all.calls == 0);
    OK(ucrux_ucp_recv(all.worker, 1, NULL, 0, NULL));
    while (all.calls == 0)
        EXPECT(ucrux_ucp_worker_progress(all.worker) >= 0);
    EXPECT(all.calls == 2);

    len = sizeof address;
    OK(ucrux_uct_md_open(context, "self", "memory", &md));
    OK(ucrux_uct_worker_create(context, &all.uct_worker));
    OK(ucrux_uct_iface_open(all.uct_worker, md, &all.iface));
    ucrux_uct_md_destroy(md);
    OK(ucrux_uct_iface_set_am_handler(all.iface, 0, destroy_transport_layer, &all));
    OK(ucrux_uct_iface_address(all.iface, address, &len));
    OK(ucrux_uct_ep_connect(all.iface, address, len, &all.uct_ep));
    OK(ucrux_uct_am_short(all.uct_ep, 0, 0, "bye", 4));
    OK(ucrux_uct_am_short(all.uct_ep, 0, 0, "unheard", 8));
    EXPECT(ucrux_uct_worker_progress(all.uct_worker) > 0 && all.calls == 3);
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
    ucrux_ucp_listener_params door = {sizeof door, take_endpoint, NULL, &accepted, "pw", 2};
    ucrux_ucp_ep_params guest = {.size = sizeof guest, .token = "pw", .token_len = 2};
    struct mail mail = {0};
    uint64_t words[4] = {40, 0, 0, 0}, notice = 9;
    char text[4096] = "", got[8] = "";
    size_t len = sizeof text;

    OK(ucrux_ucp_context_create(context, NULL, &ucp));
    OK(ucrux_ucp_worker_create(ucp, NULL, &client));
    OK(ucrux_ucp_worker_create(ucp, NULL, &server));
    OK(ucrux_ucp_sink_create_queue(4, &queue));
    params.sink = queue;
    OK(ucrux_ucp_listener_create(server, "127.0.0.1:0", &door, &listener));
    sprintf(text, "localhost:%d", ucrux_ucp_listener_port(listener));
    OK(ucrux_ucp_ep_connect_socket(client, text, &guest, &ep));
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

    OK(ucrux_ucp_am_inject(ep, 300, 77, "at once", 8));
    while (strcmp(mail.last, "at once") != 0)
        progress_both();
    scatter_lists(ep);
    multi_receive(ep);
    generic_buffers(ep);
    immediate_completion(ep);
    active_rendezvous(ep);
    separate_streams();
    answering(ucrux_ucp_ep_peer(accepted));

    len = sizeof text;
    OK(ucrux_ucp_region_register(ucp, words, sizeof words, ALL_RIGHTS, &region));
    OK(ucrux_ucp_region_pack_key(region, text, &len));
    OK(ucrux_ucp_key_unpack(ep, text, len, &key));
    EXPECT(finish(ucrux_ucp_atomic(ep, UCRUX_ATOMIC_ADD, 8, 2, 0, key, 0, &params)).data == 40);
    OK(finish(ucrux_ucp_put_pages(ep, "s\0page", 6, key, pages, 2, &notice, &params)).status);
    EXPECT(finish(ucrux_ucp_recv(server, notice, NULL, 0, &params)).tag == notice);
    OK(finish(ucrux_ucp_get(ep, got, 6, key, 8, &params)).status);
    EXPECT(words[0] == 42 && strcmp(got, "pages") == 0);

    OK(ucrux_ucp_put_inject(ep, "P", 1, key, 8));
    OK(ucrux_ucp_atomic_inject(ep, UCRUX_ATOMIC_XOR, 8, 3, 0, key, 0));
    OK(finish(ucrux_ucp_worker_flush(client, &params)).status);
    OK(finish(ucrux_ucp_get_pages(ep, got, 6, key, pages, 2, NULL, &params)).status);
    EXPECT(words[0] == 41 && memcmp(got, "s\0Page", 6) == 0);
    flushing_memory_and_discarding(ep, key, (char *)words);
    mapping(ucp, ep);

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

/* tcp may listen only on a port that is taken. */
static void a_device_that_fails_to_open(ucrux_context *context)
{
    char port[32];
    const char *settings[] = {"TLS=shm,tcp", "NET_DEVICES=lo", port, "STRICT=y"};
    ucrux_context_params params = {sizeof params, settings, 3};
    ucrux_ucp_listener_params door = {.size = sizeof door, .accepted = take_endpoint};
    ucrux_ucp_listener *listener;
    ucrux_ucp_worker *holder, *worker;
    ucrux_ucp_context *ucp;

    OK(ucrux_ucp_context_create(context, NULL, &ucp));
    OK(ucrux_ucp_worker_create(ucp, NULL, &holder));
    OK(ucrux_ucp_listener_create(holder, "127.0.0.1:0", &door, &listener));
    ucrux_ucp_context_destroy(ucp);
    sprintf(port, "TCP_PORT_RANGE=%d", ucrux_ucp_listener_port(listener));
    for (; params.setting_count <= 4; params.setting_count++) {
        OK(ucrux_context_create(&params, &context));
        OK(ucrux_ucp_context_create(context, NULL, &ucp));
        if (params.setting_count == 3)
            OK(ucrux_ucp_worker_create(ucp, NULL, &worker));
        else
            EXPECT(ucrux_ucp_worker_create(ucp, NULL, &worker) < 0 &&
                   strstr(ucrux_last_error(), "TCP_PORT_RANGE"));
        ucrux_ucp_worker_destroy(worker);
        ucrux_ucp_context_destroy(ucp);
        ucrux_context_destroy(context);
    }
    ucrux_ucp_listener_destroy(listener);
    ucrux_ucp_worker_destroy(holder);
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
    hints(context);
    protocol_layer(context);
    destroying_in_callbacks(context);
    a_device_that_fails_to_open(context);
    ucrux_context_destroy(context);
    return 0;
}
