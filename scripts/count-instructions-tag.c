/* The tagged program of scripts/count-instructions, which explains the method. It is built against
 * UCX, and runs on either library. */

#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))
#define COUNTED __attribute__((noinline, noipa))

enum { WARM_UP = 64, SETTLE_MICROSECONDS = 500 };

static int unfinished;

static void sent(void *request, ucs_status_t status, void *argument) {
    MUST(status == UCS_OK);
    unfinished--;
    ucp_request_free(request);
}

static void received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *argument) {
    sent(request, status, argument);
}

static void count(void *request) {
    MUST(!UCS_PTR_IS_ERR(request));
    unfinished += request != NULL;
}

COUNTED void counted_post(ucp_ep_h from, ucp_worker_h to, const uint64_t *out, uint64_t *in) {
    ucp_request_param_t receive = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.recv = received};
    ucp_request_param_t send = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.send = sent};
    count(ucp_tag_recv_nbx(to, in, sizeof *in, *out % 8, -1, &receive));
    count(ucp_tag_send_nbx(from, out, sizeof *out, *out % 8, &send));
}

COUNTED void counted_reap(ucp_worker_h worker) {
    ucp_worker_progress(worker);
}

COUNTED void start_counting(void) {}

int main(int argc, char **argv) {
    MUST(argc == 3);
    long messages = atol(argv[1]), burst = atol(argv[2]);
    ucp_worker_h workers[2];
    ucp_ep_h endpoints[2];
    for (int side = 0; side < 2; side++) {
        ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
        ucp_context_h context;
        MUST(ucp_init(&params, NULL, &context) == UCS_OK);
        MUST(ucp_worker_create(context, &(ucp_worker_params_t){0}, &workers[side]) == UCS_OK);
    }
    for (int side = 0; side < 2; side++) {
        ucp_address_t *address;
        size_t len;
        MUST(ucp_worker_get_address(workers[!side], &address, &len) == UCS_OK);
        ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
        MUST(ucp_ep_create(workers[side], &params, &endpoints[side]) == UCS_OK);
    }

    uint64_t out[WARM_UP], in[WARM_UP];
    MUST(burst > 0 && WARM_UP % burst == 0);
    for (long number = 0, from = 0; number < WARM_UP + messages; number += burst, from = !from) {
        if (number == WARM_UP) start_counting();
        for (long at = 0; at < burst; at++) {
            out[at] = number + at;
            counted_post(endpoints[from], workers[!from], &out[at], &in[at]);
        }
        do {
            usleep(SETTLE_MICROSECONDS * burst);
            counted_reap(workers[!from]);
            counted_reap(workers[from]);
        } while (unfinished);
        for (long at = 0; at < burst; at++) MUST(in[at] == out[at]);
    }
    _exit(0);
}
