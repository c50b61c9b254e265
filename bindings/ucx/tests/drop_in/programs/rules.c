/* What programs count on in UCX's behaviour, between two workers of one thread. It passes on UCX too. */

#include <arpa/inet.h>
#include <poll.h>
#include <string.h>

#include "pair.h"

enum { LONG = 3 << 20, MARK = 0x5eed };

struct private_area {
    int mark, uses;
};

static char sent[LONG], landed[LONG];
static int inits, cleanups, calls;
static ucs_status_t last_status;
static ucp_tag_recv_info_t last_info;

static void init_request(void *request) {
    *(struct private_area *)request = (struct private_area){MARK, 0};
    inits++;
}

static void clean_request(void *request) {
    CHECK(((struct private_area *)request)->mark == MARK);
    cleanups++;
}

static void on_receive(void *, ucs_status_t status, const ucp_tag_recv_info_t *info, void *data) {
    CHECK(data == &calls);
    calls++, last_status = status;
    if (status != UCS_ERR_CANCELED)
        last_info = *info;
}

#define WITH_CALLBACK(mask) \
    PARAMS(FIELD(CALLBACK) | FIELD(USER_DATA) | (mask), .cb.recv = on_receive, .user_data = &calls)

static void send_unexpected(ucp_tag_t tag, size_t len) {
    ucp_tag_recv_info_t info;
    OK(await(ucp_tag_send_nbx(out, sent, len, tag, PLAIN)));
    UNTIL(ucp_tag_probe_nb(far, tag, ALL, 0, &info));
    CHECK(info.sender_tag == tag && info.length == len);
}

static void reuse_leaves_the_private_area_alone(void) {
    int most_uses = 0;
    for (int round = 0; round < 1000; round++) {
        struct private_area *request = ucp_tag_recv_nbx(far, landed, 8, 1, ALL, PLAIN);
        CHECK(UCS_PTR_IS_PTR(request) && request->mark == MARK);
        most_uses = ++request->uses > most_uses ? request->uses : most_uses;
        OK(await(ucp_tag_send_nbx(out, sent, 8, 1, PLAIN)));
        OK(await(request));
    }
    CHECK(most_uses > 1 && inits < 1000);
}

static void the_callers_request_holds_an_immediate_outcome(void) {
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    ucp_tag_recv_info_t info;
    OK(ucp_context_query(context, &attr));
    char *memory = memset(malloc(attr.request_size), 0xff, attr.request_size);
    void *request = memory + attr.request_size;
    send_unexpected(2, 5);
    ucp_tag_recv_nbx(far, landed, 8, 0, 0, PARAMS(FIELD(REQUEST), .request = request));
    OK(ucp_request_test(request, &info));
    CHECK(info.sender_tag == 2 && info.length == 5);
    CHECK(ucp_tag_recv_nbx(far, landed, 8, 0, 0, PARAMS(FIELD(REQUEST), .request = request)) == request);
    OK(await(ucp_tag_send_nbx(out, sent, 7, 3, PLAIN)));
    UNTIL(ucp_request_test(request, &info) == UCS_OK);
    CHECK(info.sender_tag == 3 && info.length == 7);
    free(memory);
}

static void only_a_request_has_a_callback(void) {
    send_unexpected(4, 8);
    CHECK(ucp_tag_recv_nbx(far, landed, 8, 4, ALL, WITH_CALLBACK(0)) == NULL && calls == 0);
    send_unexpected(4, 8);
    void *request = ucp_tag_recv_nbx(far, landed, 8, 4, ALL, WITH_CALLBACK(UCP_OP_ATTR_FLAG_NO_IMM_CMPL));
    CHECK(UCS_PTR_IS_PTR(request));
    OK(await(request));
    CHECK(calls == 1 && last_info.length == 8);
}

static void free_drops_the_callback_and_release_keeps_it(void) {
    memset(landed, 0, 16);
    ucp_request_free(ucp_tag_recv_nbx(far, landed, 8, 5, ALL, WITH_CALLBACK(0)));
    ucp_request_release(ucp_tag_recv_nbx(far, landed + 8, 8, 5, ALL, WITH_CALLBACK(0)));
    OK(await(ucp_tag_send_nbx(out, sent, 8, 5, PLAIN)));
    OK(await(ucp_tag_send_nbx(out, sent + 8, 8, 5, PLAIN)));
    UNTIL(memcmp(sent, landed, 16) == 0);
    CHECK(calls == 1);
}

static void cancel_calls_back_within_the_call(void) {
    void *request = ucp_tag_recv_nbx(far, landed, 8, 6, ALL, WITH_CALLBACK(0));
    ucp_request_cancel(far, request);
    CHECK(calls == 1 && last_status == UCS_ERR_CANCELED);
    CHECK(await(request) == UCS_ERR_CANCELED);
    request = ucp_tag_send_sync_nbx(out, sent, 8, 6, PLAIN);
    ucp_request_cancel(near, request);
    OK(await(ucp_tag_recv_nbx(far, landed, 8, 6, ALL, PLAIN)));
    OK(await(request));
    CHECK(calls == 1);
}

static void a_short_buffer_gives_the_whole_length(void) {
    void *request = ucp_tag_recv_nbx(far, landed, 8, 7, ALL, WITH_CALLBACK(0));
    OK(await(ucp_tag_send_nbx(out, sent, 100, 7, PLAIN)));
    CHECK(await(request) == UCS_ERR_MESSAGE_TRUNCATED);
    CHECK(last_info.sender_tag == 7 && last_info.length == 100);
}

static void a_removed_message_matches_nothing_else(void) {
    ucp_tag_recv_info_t info;
    ucp_tag_message_h message;
    void *send = ucp_tag_send_nbx(out, sent, LONG, 8, PLAIN);
    UNTIL((message = ucp_tag_probe_nb(far, 8, ALL, 1, &info)));
    CHECK(info.length == LONG && !ucp_tag_probe_nb(far, 8, ALL, 0, &info));
    OK(await(ucp_tag_msg_recv_nbx(far, landed, LONG, message, PLAIN)));
    OK(await(send));
    CHECK(memcmp(sent, landed, LONG) == 0);
}

/* A generic datatype, whose bytes are the buffer's with every bit inverted. */
struct inverted {
    char *bytes;
    size_t len;
};
static int unfinished;

static void *start_unpack(void *, void *buffer, size_t count) {
    struct inverted *state = malloc(sizeof *state);
    *state = (struct inverted){buffer, count};
    unfinished++;
    return state;
}

static void *start_pack(void *, const void *buffer, size_t count) {
    return start_unpack(NULL, (void *)buffer, count);
}

static size_t packed_size(void *state) {
    return ((struct inverted *)state)->len;
}

static size_t pack(void *state, size_t offset, void *to, size_t room) {
    struct inverted *from = state;
    size_t len = room < from->len - offset ? room : from->len - offset;
    for (size_t i = 0; i < len; i++)
        ((char *)to)[i] = ~from->bytes[offset + i];
    return len;
}

static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t len) {
    for (size_t i = 0; i < len; i++)
        ((struct inverted *)state)->bytes[offset + i] = ~((char *)from)[i];
    return UCS_OK;
}

static void finish(void *state) {
    unfinished--;
    free(state);
}

static void datatypes_meet_and_are_finished_once(void) {
    ucp_datatype_t inverted;
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, finish};
    OK(ucp_dt_create_generic(&ops, NULL, &inverted));
    memset(&ops, 0, sizeof ops);
    ucp_request_param_t *generic = PARAMS(FIELD(DATATYPE), .datatype = inverted);
    ucp_request_param_t *list = PARAMS(FIELD(DATATYPE), .datatype = ucp_dt_make_iov());
    for (size_t len = 3; len <= LONG; len *= 32) {
        ucp_dt_iov_t parts[] = {{sent, 1}, {NULL, 0}, {sent + 1, len - 1}};
        void *request = ucp_tag_recv_nbx(far, landed, len, 9, ALL, generic);
        OK(await(ucp_tag_send_nbx(out, parts, 3, 9, list)));
        OK(await(request));
        CHECK(landed[0] == ~sent[0] && landed[len - 1] == ~sent[len - 1]);
        request = ucp_tag_recv_nbx(far, landed, len, 9, ALL, generic);
        OK(await(ucp_tag_send_nbx(out, sent, len, 9, generic)));
        OK(await(request));
        CHECK(memcmp(sent, landed, len) == 0 && unfinished == 0);
    }
    void *request = ucp_tag_recv_nbx(far, landed, 8, 9, ALL, generic);
    ucp_request_cancel(far, request);
    /* UCX never finishes this one. */
    CHECK(await(request) == UCS_ERR_CANCELED && (unfinished == 0 || !getenv("LD_PRELOAD")));
    ucp_dt_destroy(inverted);
}

static ucs_status_t refuse_to_unpack(void *, size_t, const void *, size_t) {
    return UCS_ERR_NO_ELEM;
}

static void a_receive_fails_as_its_unpack_does(void) {
    ucp_datatype_t refusing;
    OK(ucp_dt_create_generic(&(ucp_generic_dt_ops_t){start_pack, start_unpack, packed_size, pack, refuse_to_unpack, finish},
                             NULL, &refusing));
    void *request = ucp_tag_recv_nbx(far, landed, 8, 9, ALL, PARAMS(FIELD(DATATYPE), .datatype = refusing));
    OK(await(ucp_tag_send_nbx(out, sent, 8, 9, PLAIN)));
    CHECK(await(request) == UCS_ERR_NO_ELEM);
    ucp_dt_destroy(refusing);
}

static struct {
    void *data;
    size_t len;
    const void *header;
    ucp_am_recv_param_t params;
} kept;

static ucs_status_t keep(void *arg, const void *header, size_t header_len, void *data, size_t len,
                         const ucp_am_recv_param_t *params) {
    CHECK(arg == &kept && header_len == 5 && memcmp(header, "head", 5) == 0);
    kept.header = header, kept.data = data, kept.len = len, kept.params = *params;
    return UCS_INPROGRESS;
}

static ucs_status_t take_whole(void *, void *data, size_t len, ucp_ep_h reply, unsigned) {
    CHECK(reply == NULL && memcmp(data, sent, len) == 0);
    calls++;
    return UCS_OK;
}

static void on_send(void *, ucs_status_t) {}

static void active_messages_can_be_kept(void) {
    ucp_am_handler_param_t handler = {
        .field_mask = 0xf, .id = 3, .flags = UCP_AM_FLAG_PERSISTENT_DATA, .cb = keep, .arg = &kept};
    OK(ucp_worker_set_am_recv_handler(far, &handler));
    for (int round = 0; round < 4; round++) {
        int is_rendezvous = round & 1, is_received = round & 2;
        size_t len = is_rendezvous ? LONG : 100;
        unsigned flags = is_rendezvous ? UCP_AM_SEND_FLAG_RNDV : UCP_AM_SEND_FLAG_EAGER;
        kept.data = NULL;
        void *send = ucp_am_send_nbx(out, 3, "head", 5, sent, len,
                                     PARAMS(FIELD(FLAGS), .flags = flags | UCP_AM_SEND_FLAG_REPLY));
        UNTIL(kept.data);
        CHECK(kept.len == len && kept.params.reply_ep == back);
        CHECK(kept.params.recv_attr & (is_rendezvous ? UCP_AM_RECV_ATTR_FLAG_RNDV : UCP_AM_RECV_ATTR_FLAG_DATA));
        memset(landed, 0, len);
        for (int i = 0; i < 100; i++) {
            send_unexpected(12, 4000);
            OK(await(ucp_tag_recv_nbx(far, landed + LONG - 4000, 4000, 12, ALL, PLAIN)));
        }
        CHECK(memcmp(kept.header, "head", 5) == 0);
        if (is_received) {
            OK(await(ucp_am_recv_data_nbx(far, kept.data, landed, len, PLAIN)));
            CHECK(memcmp(sent, landed, len) == 0);
        } else {
            ucp_am_data_release(far, kept.data);
        }
        OK(await(send));
    }
    OK(ucp_worker_set_am_handler(far, 4, take_whole, NULL, UCP_AM_FLAG_WHOLE_MSG));
    OK(await(ucp_am_send_nb(out, 4, sent, LONG, ucp_dt_make_contig(1), on_send, 0)));
    UNTIL(calls == 1);
}

static ucs_status_t reject(void *, const void *, size_t, void *, size_t, const ucp_am_recv_param_t *) {
    return UCS_ERR_REJECTED;
}

static void a_handlers_refusal_fails_the_rendezvous(void) {
    OK(ucp_worker_set_am_recv_handler(far, &(ucp_am_handler_param_t){.field_mask = 5, .id = 6, .cb = reject}));
    ucp_request_param_t *rendezvous = PARAMS(FIELD(FLAGS), .flags = UCP_AM_SEND_FLAG_RNDV);
    CHECK(await(ucp_am_send_nbx(out, 6, NULL, 0, sent, LONG, rendezvous)) == UCS_ERR_REJECTED);
}

static void a_rendezvous_without_a_handler_fails(void) {
    /* UCX 1.13 reads past its table of handlers. */
    if (!getenv("LD_PRELOAD"))
        return;
    ucp_request_param_t *rendezvous = PARAMS(FIELD(FLAGS), .flags = UCP_AM_SEND_FLAG_RNDV);
    CHECK(await(ucp_am_send_nbx(out, 40000, NULL, 0, sent, LONG, rendezvous)) == UCS_ERR_INVALID_PARAM);
}

static int is_sent;

static void note_send(void *, ucs_status_t, void *) {
    is_sent = 1;
}

static ucs_status_t count_after_send(void *, const void *, size_t, void *, size_t, const ucp_am_recv_param_t *) {
    CHECK(is_sent);
    calls++;
    return UCS_OK;
}

/* MPICH uses one request for a query and its reply, and waits for counts of messages to equal a number. */
static void replies_come_after_the_sends_callback_and_one_at_a_time(void) {
    ucp_am_handler_param_t handler = {.field_mask = 5, .id = 5, .cb = count_after_send};
    OK(ucp_worker_set_am_recv_handler(near, &handler));
    kept.data = NULL;
    void *send = ucp_am_send_nbx(out, 3, "head", 5, sent, 20000,
                                 PARAMS(FIELD(FLAGS) | FIELD(CALLBACK), .flags = UCP_AM_SEND_FLAG_RNDV, .cb.send = note_send));
    UNTIL(kept.data);
    ucp_am_data_release(far, kept.data);
    for (int i = 0; i < 3; i++)
        CHECK(!UCS_PTR_IS_ERR(ucp_am_send_nbx(back, 5, NULL, 0, sent, 8, PLAIN)));
    for (int i = 0; i < 1000; i++)
        ucp_worker_progress(far);
    UNTIL(calls > 0);
    CHECK(calls == 1);
    UNTIL(calls == 3);
    OK(await(send));
}

static void a_stream_receive_ends_between_elements(void) {
    size_t len = 0;
    OK(await(ucp_stream_send_nbx(out, sent, 6, PLAIN)));
    void *request = ucp_stream_recv_nbx(back, landed, 5, &len, PARAMS(FIELD(DATATYPE), .datatype = ucp_dt_make_contig(4)));
    for (int i = 0; i < 1000; i++)
        ucp_worker_progress(near), ucp_worker_progress(far);
    OK(await(ucp_stream_send_nbx(out, sent + 6, 2, PLAIN)));
    UNTIL(ucp_stream_recv_request_test(request, &len) == UCS_OK);
    CHECK(len == 8 && memcmp(sent, landed, 8) == 0);
    ucp_request_free(request);
}

static void a_stream_keeps_no_bounds_and_needs_no_receive(void) {
    size_t len;
    ucp_stream_poll_ep_t readable;
    OK(await(ucp_stream_send_nbx(out, sent, LONG, PLAIN)));
    OK(await(ucp_stream_recv_nbx(back, landed, LONG, &len, PARAMS(FIELD(FLAGS), .flags = UCP_STREAM_RECV_FLAG_WAITALL))));
    CHECK(memcmp(sent, landed, LONG) == 0 && !ucp_stream_recv_data_nb(back, &len));
    ucp_dt_iov_t swapped[] = {{sent + 1, LONG - 1}, {sent, 1}};
    OK(await(ucp_stream_send_nbx(out, swapped, 2, PARAMS(FIELD(DATATYPE), .datatype = ucp_dt_make_iov()))));
    OK(await(ucp_stream_recv_nbx(back, landed, LONG, &len, PARAMS(FIELD(FLAGS), .flags = UCP_STREAM_RECV_FLAG_WAITALL))));
    CHECK(memcmp(sent + 1, landed, LONG - 1) == 0 && landed[LONG - 1] == sent[0]);
    OK(await(ucp_stream_send_nbx(out, sent, 10, PLAIN)));
    UNTIL(ucp_stream_worker_poll(far, &readable, 1, 0) == 1);
    CHECK(readable.ep == back && readable.user_data == &back);
    CHECK(ucp_stream_recv_nbx(back, landed, 4, &len, PLAIN) == NULL && len == 4);
    char *rest = ucp_stream_recv_data_nb(back, &len);
    CHECK(UCS_PTR_IS_PTR(rest) && len == 6 && memcmp(rest, sent + 4, 6) == 0);
    ucp_stream_data_release(back, rest);
}

static void remote_memory_is_named_by_address(void) {
    static uint64_t own[LONG / 8];
    for (int allocates = 0; allocates < 2; allocates++) {
        ucp_mem_map_params_t map = {.field_mask = 7, .address = allocates ? NULL : own, .length = LONG,
                                    .flags = allocates ? UCP_MEM_MAP_ALLOCATE : 0};
        ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
        ucp_mem_h memh;
        ucp_rkey_h rkey;
        void *packed;
        size_t len;
        OK(ucp_mem_map(context, &map, &memh));
        OK(ucp_mem_query(memh, &attr));
        OK(ucp_rkey_pack(context, memh, &packed, &len));
        OK(ucp_ep_rkey_unpack(out, packed, &rkey));
        ucp_rkey_buffer_release(packed);
        uint64_t *words = attr.address, at = (uintptr_t)words, operand = 5, reply = 9;

        CHECK(ucp_put_nbi(out, sent, LONG - 8, at + 8, rkey) >= UCS_OK);
        OK(ucp_worker_fence(near));
        OK(await(ucp_put_nbx(out, &operand, 8, at, rkey, PLAIN)));
        OK(await(ucp_ep_flush_nbx(out, PLAIN)));
        CHECK(words[0] == 5 && memcmp(words + 1, sent, LONG - 8) == 0);
        OK(await(ucp_get_nbx(out, landed, LONG, at, rkey, PLAIN)));
        CHECK(memcmp(words, landed, LONG) == 0);

        ucp_request_param_t *fetch = PARAMS(FIELD(DATATYPE) | FIELD(REPLY_BUFFER),
                                            .datatype = ucp_dt_make_contig(8), .reply_buffer = &reply);
        OK(await(ucp_atomic_op_nbx(out, UCP_ATOMIC_OP_CSWAP, &operand, 1, at, rkey, fetch)));
        CHECK(reply == 5 && words[0] == 9);
        OK(ucp_atomic_post(out, UCP_ATOMIC_POST_OP_XOR, 3, 4, at, rkey));
        OK(await(ucp_worker_flush_nbx(near, PLAIN)));
        CHECK(words[0] == 10);
        ucp_rkey_destroy(rkey);
        OK(ucp_mem_unmap(context, memh));
    }
}

static void count_access(void *request, ucs_status_t status, void *) {
    OK(status);
    calls++;
    ucp_request_free(request);
}

/* As NIXL moves pages: many accesses that name their registration, and then a flush. */
static void a_flush_ends_a_burst_of_accesses(void) {
    enum { PAGE = 1024, PAGES = LONG / PAGE };
    static char pool[LONG];
    char *areas[] = {pool, sent, landed};
    ucp_mem_h memhs[3];
    ucp_rkey_h rkey;
    void *packed;
    size_t len;
    for (int i = 0; i < 3; i++)
        OK(ucp_mem_map(context, &(ucp_mem_map_params_t){.field_mask = 3, .address = areas[i], .length = LONG}, &memhs[i]));
    OK(ucp_rkey_pack(context, memhs[0], &packed, &len));
    OK(ucp_ep_rkey_unpack(out, packed, &rkey));
    ucp_rkey_buffer_release(packed);
    memset(landed, 0, LONG);
    for (int is_get = 0; is_get < 2; is_get++) {
        ucp_request_param_t *params = PARAMS(FIELD(MEMH) | FIELD(CALLBACK), .memh = memhs[1 + is_get], .cb.send = count_access);
        calls = 0;
        for (int page = 0; page < PAGES; page++) {
            uint64_t at = (uintptr_t)pool + (PAGES - 1 - page) * PAGE;
            void *request = is_get ? ucp_get_nbx(out, landed + page * PAGE, PAGE, at, rkey, params)
                                   : ucp_put_nbx(out, sent + page * PAGE, PAGE, at, rkey, params);
            CHECK(!UCS_PTR_IS_ERR(request));
            calls += request == NULL;
        }
        OK(await(ucp_ep_flush_nbx(out, PLAIN)));
        CHECK(memcmp(pool, sent + LONG - PAGE, PAGE) == 0 && (!is_get || memcmp(sent, landed, LONG) == 0));
        UNTIL(calls == PAGES);
    }
    ucp_rkey_destroy(rkey);
    for (int i = 0; i < 3; i++)
        OK(ucp_mem_unmap(context, memhs[i]));
}

static void the_descriptor_wakes_for_a_message_or_a_signal(void) {
    struct pollfd watched = {.events = POLLIN};
    OK(ucp_worker_get_efd(far, &watched.fd));
    UNTIL(ucp_worker_arm(far) == UCS_OK);
    OK(ucp_worker_signal(far));
    CHECK(poll(&watched, 1, 20000) == 1);
    UNTIL(ucp_worker_arm(far) == UCS_OK);
    /* ucxx arms only once. */
    for (int round = 0; round < 3; round++) {
        void *send = ucp_tag_send_nbx(out, sent, 8, 10, PLAIN);
        ucp_worker_progress(near);
        CHECK(poll(&watched, 1, 20000) == 1);
        OK(await(ucp_tag_recv_nbx(far, landed, 8, 10, ALL, PLAIN)));
        OK(await(send));
    }
}

static void on_request(ucp_conn_request_h request, void *arg) {
    *(ucp_conn_request_h *)arg = request;
}

static void on_error(void *arg, ucp_ep_h, ucs_status_t status) {
    *(ucs_status_t *)arg = status;
}

static ucp_ep_h create_with_handler(ucp_worker_h worker, ucp_ep_params_t params, ucs_status_t *end) {
    ucp_ep_h endpoint;
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = (ucp_err_handler_t){on_error, end};
    *end = UCS_OK;
    OK(ucp_ep_create(worker, &params, &endpoint));
    return endpoint;
}

static void a_listener_rejects_or_accepts_and_hears_of_a_close(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ucp_conn_request_h request = NULL;
    ucp_listener_params_t listen = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(void *)&address, sizeof address}, .conn_handler = {on_request, &request}};
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_ep_params_t dial = {.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                            .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                            .sockaddr = {(void *)&attr.sockaddr, sizeof address}};
    ucp_request_param_t *force = PARAMS(FIELD(FLAGS), .flags = UCP_EP_CLOSE_FLAG_FORCE);
    ucp_listener_h listener;
    ucs_status_t client_end, server_end;
    OK(ucp_listener_create(near, &listen, &listener));
    OK(ucp_listener_query(listener, &attr));

    ucp_ep_h client = create_with_handler(near, dial, &client_end);
    UNTIL(request);
    OK(ucp_listener_reject(listener, request));
    UNTIL(client_end == UCS_ERR_REJECTED);
    OK(await(ucp_ep_close_nbx(client, force)));

    request = NULL;
    client = create_with_handler(near, dial, &client_end);
    UNTIL(request);
    ucp_ep_params_t accept = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request};
    ucp_ep_h server = create_with_handler(far, accept, &server_end);
    OK(await(ucp_tag_send_nbx(client, sent, 8, 11, PLAIN)));
    ucp_ep_attr_t ends[2] = {{.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR},
                             {.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR}};
    OK(ucp_ep_query(client, &ends[0]));
    OK(ucp_ep_query(server, &ends[1]));
    CHECK(memcmp(&ends[0].local_sockaddr, &ends[1].remote_sockaddr, 8) == 0);
    OK(await(ucp_ep_close_nbx(client, PLAIN)));
    UNTIL(server_end == UCS_ERR_CONNECTION_RESET);
    OK(await(ucp_tag_recv_nbx(far, landed, 8, 11, ALL, PLAIN)));
    OK(await(ucp_ep_close_nbx(server, force)));
    ucp_listener_destroy(listener);
}

/* An MPI program may cancel a send, which does nothing, and then finalize. */
static void a_close_does_not_wait_for_a_receive(void) {
    ucp_request_free(ucp_tag_send_nbx(out, sent, LONG, 13, PLAIN));
    ucp_request_free(ucp_tag_send_sync_nbx(out, sent, 8, 13, PLAIN));
    OK(await(ucp_ep_close_nbx(out, PLAIN)));
}

#define RUN(rule) (calls = 0, rule(), puts("kept: " #rule))

int main(void) {
    ucp_params_t params = {.field_mask = 0xf, .features = 0x7f, .request_size = sizeof(struct private_area),
                           .request_init = init_request, .request_cleanup = clean_request};
    for (int i = 0; i < LONG; i++)
        sent[i] = 1 + i % 251;
    open_pair(&params, UCS_THREAD_MODE_SINGLE);

    RUN(reuse_leaves_the_private_area_alone);
    RUN(the_callers_request_holds_an_immediate_outcome);
    RUN(only_a_request_has_a_callback);
    RUN(free_drops_the_callback_and_release_keeps_it);
    RUN(cancel_calls_back_within_the_call);
    RUN(a_short_buffer_gives_the_whole_length);
    RUN(a_removed_message_matches_nothing_else);
    RUN(datatypes_meet_and_are_finished_once);
    RUN(a_receive_fails_as_its_unpack_does);
    RUN(active_messages_can_be_kept);
    RUN(a_handlers_refusal_fails_the_rendezvous);
    RUN(a_rendezvous_without_a_handler_fails);
    RUN(replies_come_after_the_sends_callback_and_one_at_a_time);
    RUN(a_stream_receive_ends_between_elements);
    RUN(a_stream_keeps_no_bounds_and_needs_no_receive);
    RUN(a_flush_ends_a_burst_of_accesses);
    RUN(remote_memory_is_named_by_address);
    RUN(the_descriptor_wakes_for_a_message_or_a_signal);
    RUN(a_listener_rejects_or_accepts_and_hears_of_a_close);
    RUN(a_close_does_not_wait_for_a_receive);

    OK(await(ucp_ep_close_nbx(back, PLAIN)));
    ucp_worker_destroy(near), ucp_worker_destroy(far);
    ucp_cleanup(context);
    /* UCX leaks the requests of the two sends that were never matched. */
    CHECK(cleanups == inits - (getenv("LD_PRELOAD") ? 0 : 2));
}
