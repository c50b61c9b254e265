/* A program that starts CUDA after ucp_init, and hands over a GPU's memory. With the argument `refused`,
 * that must be refused. */

#include <dlfcn.h>
#include <string.h>

#include "pair.h"

enum { LONG = 1 << 20, PAGE = 4096, NOT_INITIALIZED = 3 };

static char sent[LONG], landed[LONG];
static void *driver, *first, *second;

#define CUDA(name, ...) ((int (*)())dlsym(driver, name))(__VA_ARGS__)

static void pass(void *from, void *to, size_t len) {
    void *receive = ucp_tag_recv_nbx(far, to, len, 1, ALL, PLAIN);
    OK(await(ucp_tag_send_nbx(out, from, len, 1, PLAIN)));
    OK(await(receive));
}

static ucs_status_t map(void *address, ucs_memory_type_t type, ucp_mem_h *memh) {
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = address, .length = LONG, .flags = address ? 0 : UCP_MEM_MAP_ALLOCATE, .memory_type = type};
    return ucp_mem_map(context, &params, memh);
}

static char *address_of(ucp_mem_h memh, ucs_memory_type_t type) {
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_MEM_TYPE};
    OK(ucp_mem_query(memh, &attr));
    CHECK(attr.mem_type == type);
    return attr.address;
}

static ucp_rkey_h key_of(ucp_mem_h memh) {
    void *packed;
    size_t len;
    ucp_rkey_h rkey;
    OK(ucp_rkey_pack(context, memh, &packed, &len));
    OK(ucp_ep_rkey_unpack(out, packed, &rkey));
    ucp_rkey_buffer_release(packed);
    return rkey;
}

static void start_cuda(void) {
    void *cuda_context;
    CHECK(driver = dlopen("libcuda.so.1", RTLD_NOW));
    CHECK(CUDA("cuDeviceGetCount", &(int){0}) == NOT_INITIALIZED);
    OK(CUDA("cuInit", 0));
    OK(CUDA("cuDevicePrimaryCtxRetain", &cuda_context, 0));
    OK(CUDA("cuCtxPushCurrent_v2", cuda_context));
    /* The stand-in allocates only in the relaxed mode. */
    OK(CUDA("cuThreadExchangeStreamCaptureMode", &(unsigned){2}));
    OK(CUDA("cuMemAlloc_v2", &first, (size_t)LONG));
    OK(CUDA("cuMemAlloc_v2", &second, (size_t)LONG));
}

static void messages(void) {
    for (size_t len = 8; len <= LONG; len *= 2) {
        memset(sent, 1 + len % 251, len);
        pass(sent, first, len), pass(first, second, len), pass(second, landed, len);
        CHECK(memcmp(sent, landed, len) == 0);
    }
}

/* A burst of puts from `first` into new memory of this type, each page to the opposite end. */
static void pages(ucs_memory_type_t type) {
    ucp_mem_h source, target;
    void *puts[LONG / PAGE];
    OK(map(first, UCS_MEMORY_TYPE_UNKNOWN, &source));
    OK(map(NULL, type, &target));
    char *from = address_of(source, UCS_MEMORY_TYPE_CUDA), *to = address_of(target, type);
    ucp_rkey_h rkey = key_of(target);
    for (size_t at = 0; at < LONG; at += PAGE)
        memset(sent + at, at / PAGE + type, PAGE);
    pass(sent, first, LONG);
    for (size_t at = 0; at < LONG; at += PAGE)
        puts[at / PAGE] = ucp_put_nbx(out, from + at, PAGE, (uintptr_t)to + LONG - PAGE - at, rkey,
                                      PARAMS(FIELD(MEMH), .memh = source));
    for (size_t page = 0; page < LONG / PAGE; page++)
        OK(await(puts[page]));
    OK(await(ucp_ep_flush_nbx(out, PLAIN)));
    pass(to, landed, LONG);
    for (size_t at = 0; at < LONG; at += PAGE)
        CHECK(memcmp(sent + at, landed + LONG - PAGE - at, PAGE) == 0);
    ucp_rkey_destroy(rkey);
    OK(ucp_mem_unmap(context, source));
    OK(ucp_mem_unmap(context, target));
}

static void atomics_are_refused(ucp_mem_h on_host) {
    uint64_t word = 1, at = (uintptr_t)address_of(on_host, UCS_MEMORY_TYPE_HOST);
    ucp_rkey_h rkey = key_of(on_host);
    for (void **pair = (void *[]){&word, first, &word, NULL}; pair[1]; pair++) {
        ucp_request_param_t *fetch = PARAMS(FIELD(DATATYPE) | FIELD(REPLY_BUFFER),
                                            .datatype = ucp_dt_make_contig(8), .reply_buffer = pair[1]);
        CHECK(await(ucp_atomic_op_nbx(out, UCP_ATOMIC_OP_ADD, pair[0], 1, at, rkey, fetch)) == UCS_ERR_UNSUPPORTED);
    }
    CHECK(ucp_atomic_cswap64(out, 0, 1, at, rkey, first) == UCS_ERR_UNSUPPORTED);
    ucp_rkey_destroy(rkey);
}

static void everything_is_refused(void) {
    ucp_mem_h memh;
    CHECK(map(first, UCS_MEMORY_TYPE_UNKNOWN, &memh) == UCS_ERR_UNSUPPORTED);
    CHECK(map(NULL, UCS_MEMORY_TYPE_CUDA, &memh) == UCS_ERR_UNSUPPORTED);
    for (size_t len = 8; len <= LONG; len *= 2) {
        CHECK(await(ucp_tag_send_nbx(out, first, len, 1, PLAIN)) == UCS_ERR_UNSUPPORTED);
        CHECK(await(ucp_tag_recv_nbx(far, first, len, 1, ALL, PLAIN)) == UCS_ERR_UNSUPPORTED);
        pass(sent, landed, len);
    }
}

int main(int argc, char **) {
    int is_refused = argc > 1;
    ucp_mem_h on_host;
    open_pair(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES,
                              .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64},
              UCS_THREAD_MODE_SINGLE);
    OK(map(NULL, UCS_MEMORY_TYPE_HOST, &on_host));
    pass(sent, landed, LONG);
    start_cuda();
    ucp_context_attr_t offer = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    OK(ucp_context_query(context, &offer));
    CHECK(!(offer.memory_types & 1 << UCS_MEMORY_TYPE_CUDA) == is_refused);
    atomics_are_refused(on_host);
    if (is_refused)
        everything_is_refused();
    else
        messages(), pages(UCS_MEMORY_TYPE_CUDA), pages(UCS_MEMORY_TYPE_CUDA_MANAGED), pages(UCS_MEMORY_TYPE_HOST);
    puts("all checks passed");
}
