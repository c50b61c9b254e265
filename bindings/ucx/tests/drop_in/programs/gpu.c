/* Tagged messages from and to a GPU's memory. With the argument `refused`, they must be refused. */

#include <dlfcn.h>
#include <string.h>

#include "pair.h"

enum { LONG = 1 << 20, CU_MEMORY_TYPES = 1 << UCS_MEMORY_TYPE_CUDA };

static void *driver;

#define CUDA(name, ...) CHECK(((int (*)())dlsym(driver, name))(__VA_ARGS__) == 0)

static void pass(void *from, void *to, size_t len) {
    void *receive = ucp_tag_recv_nbx(far, to, len, 1, ALL, PLAIN);
    OK(await(ucp_tag_send_nbx(out, from, len, 1, PLAIN)));
    OK(await(receive));
}

int main(int argc, char **) {
    static char sent[LONG], landed[LONG];
    void *cuda_context, *first, *second;
    CHECK(driver = dlopen("libcuda.so.1", RTLD_NOW));
    CUDA("cuInit", 0);
    CUDA("cuDevicePrimaryCtxRetain", &cuda_context, 0);
    CUDA("cuCtxPushCurrent_v2", cuda_context);
    /* The stand-in allocates only in the relaxed mode. */
    CUDA("cuThreadExchangeStreamCaptureMode", &(unsigned){2});
    CUDA("cuMemAlloc_v2", &first, (size_t)LONG);
    CUDA("cuMemAlloc_v2", &second, (size_t)LONG);
    open_pair(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG},
              UCS_THREAD_MODE_SINGLE);
    ucp_context_attr_t offer = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    OK(ucp_context_query(context, &offer));
    CHECK(!(offer.memory_types & CU_MEMORY_TYPES) == (argc > 1));
    for (size_t len = 8; len <= LONG; len *= 2) {
        memset(sent, 1 + len % 251, len);
        if (argc > 1) {
            CHECK(await(ucp_tag_send_nbx(out, first, len, 1, PLAIN)) == UCS_ERR_UNSUPPORTED);
            CHECK(await(ucp_tag_recv_nbx(far, first, len, 1, ALL, PLAIN)) == UCS_ERR_UNSUPPORTED);
            pass(sent, landed, len);
        } else {
            pass(sent, first, len), pass(first, second, len), pass(second, landed, len);
        }
        CHECK(memcmp(sent, landed, len) == 0);
    }
    if (argc == 1) {
        ucp_mem_h memh;
        ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_MEM_TYPE};
        OK(ucp_mem_map(context, &(ucp_mem_map_params_t){.field_mask = 3, .address = first, .length = LONG}, &memh));
        OK(ucp_mem_query(memh, &attr));
        CHECK(attr.mem_type == UCS_MEMORY_TYPE_CUDA);
    }
    puts("all checks passed");
}
