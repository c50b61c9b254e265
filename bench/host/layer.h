/* The few calls that the programs here need, over ucrux (-DUCRUX) or over UCX. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "error: line %d: %s\n", __LINE__, #condition), exit(1)))

struct address {
    size_t len;
    char bytes[2040];
};

/* Operations that have started, and not completed. */
static int open_operations;

#ifdef UCRUX
#include <ucrux.h>

typedef ucrux_ucp_ep *endpoint;
static ucrux_ucp_worker *worker;
static ucrux_ucp_params notify;

static void on_completion(void *argument, const ucrux_ucp_completion *done)
{
    CHECK(done->status == UCRUX_OK);
    open_operations--;
}

static void open_worker(struct address *own)
{
    ucrux_context *context;
    ucrux_ucp_context *ucp;
    ucrux_ucp_sink *sink;

    CHECK(!ucrux_context_create(NULL, &context) && !ucrux_ucp_context_create(context, NULL, &ucp));
    CHECK(!ucrux_ucp_worker_create(ucp, NULL, &worker));
    CHECK(!ucrux_ucp_sink_create_callback(on_completion, NULL, &sink));
    notify = (ucrux_ucp_params){.size = sizeof notify, .sink = sink};
    own->len = sizeof own->bytes;
    CHECK(!ucrux_ucp_worker_address(worker, own->bytes, &own->len));
}

static void close_worker(void) { ucrux_ucp_worker_destroy(worker); }

static int progress(void) { return ucrux_ucp_worker_progress(worker); }

static endpoint connect_to(const struct address *peer)
{
    endpoint ep;
    CHECK(!ucrux_ucp_ep_connect(worker, peer->bytes, peer->len, NULL, &ep));
    return ep;
}

static void start_close(endpoint ep)
{
    open_operations++;
    CHECK(!ucrux_ucp_ep_close(ep, &notify));
}

static void start_send(endpoint ep, uint64_t tag, const void *bytes, size_t len)
{
    open_operations++;
    CHECK(!ucrux_ucp_send(ep, tag, bytes, len, &notify));
}

static void start_receive(uint64_t tag, void *bytes, size_t len)
{
    open_operations++;
    CHECK(!ucrux_ucp_recv(worker, tag, bytes, len, &notify));
}

#else
#include <ucp/api/ucp.h>

typedef ucp_ep_h endpoint;
static ucp_worker_h worker;

static void on_sent(void *request, ucs_status_t status, void *argument)
{
    CHECK(status == UCS_OK);
    open_operations--;
    ucp_request_free(request);
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *argument)
{
    on_sent(request, status, argument);
}

static const ucp_request_param_t sending = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.send = on_sent};
static const ucp_request_param_t receiving = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.recv = on_received};

static void count_open(void *request)
{
    CHECK(!UCS_PTR_IS_ERR(request));
    open_operations += request != NULL;
}

static void open_worker(struct address *own)
{
    ucp_params_t tagged = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_h context;
    ucp_address_t *address;

    CHECK(!ucp_init(&tagged, NULL, &context) && !ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    CHECK(!ucp_worker_get_address(worker, &address, &own->len) && own->len <= sizeof own->bytes);
    memcpy(own->bytes, address, own->len);
}

static void close_worker(void) { ucp_worker_destroy(worker); }

static int progress(void) { return ucp_worker_progress(worker); }

static endpoint connect_to(const struct address *peer)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (const void *)peer->bytes};
    endpoint ep;
    CHECK(!ucp_ep_create(worker, &params, &ep));
    return ep;
}

static void start_close(endpoint ep) { count_open(ucp_ep_close_nbx(ep, &sending)); }

static void start_send(endpoint ep, uint64_t tag, const void *bytes, size_t len)
{
    count_open(ucp_tag_send_nbx(ep, bytes, len, tag, &sending));
}

static void start_receive(uint64_t tag, void *bytes, size_t len)
{
    count_open(ucp_tag_recv_nbx(worker, bytes, len, tag, UINT64_MAX, &receiving));
}
#endif
