/* Two workers of one process, each with an endpoint to the other. */

#include <stdlib.h>
#include <time.h>
#include <ucp/api/ucp.h>

#define CHECK(condition)                                             \
    do {                                                             \
        if (!(condition)) {                                          \
            fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
            exit(1);                                                 \
        }                                                            \
    } while (0)
#define OK(call) CHECK((call) == UCS_OK)
#define UNTIL(condition)                                   \
    for (time_t end = time(NULL) + 20; !(condition);) {    \
        CHECK(time(NULL) < end);                           \
        ucp_worker_progress(near), ucp_worker_progress(far); \
    }
#define PARAMS(mask, ...) (&(ucp_request_param_t){.op_attr_mask = (mask), __VA_ARGS__})
#define FIELD(name) UCP_OP_ATTR_FIELD_##name
#define PLAIN PARAMS(0, .flags = 0)
#define ALL UINT64_MAX

static ucp_context_h context;
static ucp_worker_h near, far;
static ucp_ep_h out, back;

static inline ucs_status_t await(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    UNTIL(ucp_request_check_status(request) != UCS_INPROGRESS);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

static inline ucp_ep_h connect_to(ucp_worker_h from, ucp_worker_h to, void *user_data) {
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_USER_DATA, .user_data = user_data};
    ucp_address_t *address;
    ucp_ep_h endpoint;
    size_t len;
    OK(ucp_worker_get_address(to, &address, &len));
    params.address = address;
    OK(ucp_ep_create(from, &params, &endpoint));
    ucp_worker_release_address(to, address);
    return endpoint;
}

static inline void open_pair(const ucp_params_t *params, ucs_thread_mode_t mode) {
    ucp_worker_params_t worker = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = mode};
    OK(ucp_init(params, NULL, &context));
    OK(ucp_worker_create(context, &worker, &near));
    OK(ucp_worker_create(context, &worker, &far));
    out = connect_to(near, far, &out), back = connect_to(far, near, &back);
}
