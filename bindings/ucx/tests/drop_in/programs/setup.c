/* Prints the configuration. Then, with an argument, connects to the address in that file; or, if there
 * is no such file, writes its own address there. */

#include <ucp/api/ucp.h>

int main(int argc, char **argv) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t single = {.field_mask = 0};
    ucp_config_t *config;
    ucp_context_h context;
    ucp_worker_h worker;
    if (ucp_config_read("APP", NULL, &config) || ucp_config_modify(config, "NUM_EPS", "7") ||
        ucp_init(&params, config, &context) || ucp_worker_create(context, &single, &worker))
        return 1;
    ucp_config_print(config, stdout, NULL, UCS_CONFIG_PRINT_CONFIG);
    if (argc < 2)
        return 0;

    static char bytes[4096];
    ucp_address_t *address = (void *)bytes;
    size_t len;
    FILE *file = fopen(argv[1], "r");
    if (!file)
        return ucp_worker_get_address(worker, &address, &len) || !fwrite(address, len, 1, fopen(argv[1], "w"));
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    ucp_ep_h endpoint;
    if (fread(bytes, 1, sizeof bytes, file))
        puts(ucs_status_string(ucp_ep_create(worker, &to, &endpoint)));
}
