/*
 * The C API of ucrux. Generated from bindings/c/src; do not edit.
 *
 * - A function that returns ucrux_status checks its arguments. After a negative status,
 *   ucrux_last_error() names the cause, and nothing was started or created.
 * - A pointer is NULL or valid for what the function does with it. Destroy functions accept NULL.
 * - A struct with a `size` field may grow. Zero it, and set `size` to its sizeof. A zero field
 *   means the default, and so does NULL for a whole struct of parameters. In a struct that the
 *   library fills, the fields that it lacks are zero.
 * - Contexts, domains, regions, keys and wakers may be used from any thread. A worker and all that
 *   is used with it belong to one thread at a time.
 * - Objects may be destroyed in any order, also inside callbacks. A callback may call anything, and
 *   must return normally: no longjmp, and no exception.
 */

#ifndef UCRUX_H
#define UCRUX_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Adds the operand, wrapping around.
#define UCRUX_ATOMIC_ADD 0

// Bitwise and.
#define UCRUX_ATOMIC_AND 1

// Bitwise or.
#define UCRUX_ATOMIC_OR 2

// Bitwise exclusive or.
#define UCRUX_ATOMIC_XOR 3

// Stores the operand.
#define UCRUX_ATOMIC_SWAP 4

// Stores the operand if the word has the expected value.
#define UCRUX_ATOMIC_COMPARE_SWAP 5

// The version of the API that this header declares.
#define UCRUX_API_VERSION 1

// Peers may get from the region.
#define UCRUX_ACCESS_READ 1

// Peers may put into the region.
#define UCRUX_ACCESS_WRITE 2

// Peers may apply atomics to the region.
#define UCRUX_ACCESS_ATOMIC 4

// The longest header of `ucrux_ucp_am_send_with`.
#define UCRUX_MAX_AM_HEADER 8192

// Tagged and untagged messages.
#define UCRUX_FEATURE_TAG 1

// Active messages.
#define UCRUX_FEATURE_AM 2

// Puts and gets.
#define UCRUX_FEATURE_RMA 4

// Atomics.
#define UCRUX_FEATURE_ATOMICS 8

// Other processes can be reached.
#define UCRUX_FEATURE_INTER_PROCESS 256

// Other hosts can be reached.
#define UCRUX_FEATURE_INTER_HOST 512

// Other processes can use allocated regions without their owner calling progress.
#define UCRUX_FEATURE_ONE_SIDED 1024

// One thread at a time uses each worker, and the protocol layer starts none.
#define UCRUX_THREADING_SINGLE 1

// Several threads use one worker at once. No configuration of this API meets that.
#define UCRUX_THREADING_MULTIPLE 2

// Sends nothing until the endpoint is used, or a receive names its peer.
#define UCRUX_EP_LAZY 1

// Gives the endpoint a connection of its own, which can be aborted while others to the same worker
// carry on. Without it, all endpoints between two workers share one.
#define UCRUX_EP_SEPARATE 2

// A send or put completes when its buffer is free.
#define UCRUX_LEVEL_LOCAL 1

// It completes when the bytes will arrive even if this process exits.
#define UCRUX_LEVEL_TRANSMITTED 2

// It completes when the peer has the bytes.
#define UCRUX_LEVEL_DELIVERED 3

// A send completes when a receive has matched it.
#define UCRUX_LEVEL_MATCHED 4

// The message has no tag, or the receive takes such messages.
#define UCRUX_FLAG_UNTAGGED 1

// The message carries `data`.
#define UCRUX_FLAG_DATA 2

// Only a failure is reported.
#define UCRUX_FLAG_ERRORS_ONLY 4

// The buffer is a scatter list: its pointer is to `ucrux_ucp_iov`s, and its length is their count.
#define UCRUX_FLAG_IOV 8

// In a completion: more of the same `ucrux_ucp_recv_multi` follow.
#define UCRUX_FLAG_MORE 16

// The buffer is generic: its pointer is to a `ucrux_ucp_generic`, and its length is the packed one.
#define UCRUX_FLAG_GENERIC 32

// `ucrux_ucp_send` gives `UCRUX_OK`, and no completion, for a send that is over at once; and
// otherwise `UCRUX_IN_PROGRESS`. Any other function refuses it.
#define UCRUX_FLAG_IMMEDIATE 64

// `ucrux_ucp_am_send_with` sends the body with the header, however long it is.
#define UCRUX_FLAG_EAGER 128

// `ucrux_ucp_am_send_with` sends the body by rendezvous, however short it is.
#define UCRUX_FLAG_RENDEZVOUS 256

// `ucrux_ucp_stream_recv` completes only when its buffer is full.
#define UCRUX_FLAG_WAIT_ALL 512

// `ucrux_uct_am_short` works.
#define UCRUX_CAP_AM_SHORT 1

// `ucrux_uct_am_bcopy` works.
#define UCRUX_CAP_AM_BCOPY 2

// `ucrux_uct_am_zcopy` works.
#define UCRUX_CAP_AM_ZCOPY 4

// `ucrux_uct_put_short` works.
#define UCRUX_CAP_PUT_SHORT 8

// `ucrux_uct_put_bcopy` works.
#define UCRUX_CAP_PUT_BCOPY 16

// `ucrux_uct_put_zcopy` works.
#define UCRUX_CAP_PUT_ZCOPY 32

// `ucrux_uct_get_short` works.
#define UCRUX_CAP_GET_SHORT 64

// `ucrux_uct_get_bcopy` works.
#define UCRUX_CAP_GET_BCOPY 128

// `ucrux_uct_get_zcopy` works.
#define UCRUX_CAP_GET_ZCOPY 256

// `ucrux_uct_put_list` and `ucrux_uct_get_list` work.
#define UCRUX_CAP_LISTS 512

// The protocol layer can move long messages with a single copy.
#define UCRUX_CAP_LOANS 1024

// 32-bit atomic add works, with and without fetching.
#define UCRUX_CAP_ADD32 65536

// 32-bit atomic and works, with and without fetching.
#define UCRUX_CAP_AND32 131072

// 32-bit atomic or works, with and without fetching.
#define UCRUX_CAP_OR32 262144

// 32-bit atomic exclusive or works, with and without fetching.
#define UCRUX_CAP_XOR32 524288

// 32-bit atomic swap works, with and without fetching.
#define UCRUX_CAP_SWAP32 1048576

// 32-bit atomic compare-and-swap works, with and without fetching.
#define UCRUX_CAP_CSWAP32 2097152

// 64-bit atomic add works, with and without fetching.
#define UCRUX_CAP_ADD64 16777216

// 64-bit atomic and works, with and without fetching.
#define UCRUX_CAP_AND64 33554432

// 64-bit atomic or works, with and without fetching.
#define UCRUX_CAP_OR64 67108864

// 64-bit atomic exclusive or works, with and without fetching.
#define UCRUX_CAP_XOR64 134217728

// 64-bit atomic swap works, with and without fetching.
#define UCRUX_CAP_SWAP64 268435456

// 64-bit atomic compare-and-swap works, with and without fetching.
#define UCRUX_CAP_CSWAP64 536870912

// `ucrux_uct_ep_connect` works.
#define UCRUX_CAP_CONNECT_TO_IFACE 4294967296

// Endpoints come in pairs, from `ucrux_uct_ep_create`.
#define UCRUX_CAP_CONNECT_TO_ENDPOINT 8589934592

// Other interfaces, in other processes too, can be reached.
#define UCRUX_CAP_INTER_PROCESS 17179869184

// Other hosts can be reached.
#define UCRUX_CAP_INTER_HOST 34359738368

// Puts, gets and atomics finish without the target calling progress.
#define UCRUX_CAP_ONE_SIDED 68719476736

// Remote atomics are atomic against the target processor's too.
#define UCRUX_CAP_CPU_ATOMICS 137438953472

// The request is finished, and leaves the queue.
#define UCRUX_STEP_DONE 0

// The request sent a part, and runs again after the other endpoints' turns.
#define UCRUX_STEP_AGAIN 1

// The request got `UCRUX_ERR_NO_RESOURCE`, and runs again when resources return.
#define UCRUX_STEP_BLOCKED 2

// The settings, and every built-in transport.
typedef struct ucrux_context ucrux_context;

// A message that a probe took out of matching, or the body of an active message.
typedef struct ucrux_ucp_claim ucrux_ucp_claim;

// The open transports, which workers share.
typedef struct ucrux_ucp_context ucrux_ucp_context;

// A connection to one peer, which runs both ways.
typedef struct ucrux_ucp_ep ucrux_ucp_ep;

// A peer's key, unpacked for one endpoint.
typedef struct ucrux_ucp_key ucrux_ucp_key;

// Waits for clients at a socket address.
typedef struct ucrux_ucp_listener ucrux_ucp_listener;

// Memory that every transport of a context knows.
typedef struct ucrux_ucp_region ucrux_ucp_region;

// Takes the completions of any number of operations: a callback, or a queue.
typedef struct ucrux_ucp_sink ucrux_ucp_sink;

// One thread's progress engine. Callbacks run only in its progress calls, and when it is destroyed.
typedef struct ucrux_ucp_worker ucrux_ucp_worker;

// Counts the operations that returned `UCRUX_IN_PROGRESS`. It can be shared and reused.
typedef struct ucrux_uct_completion ucrux_uct_completion;

// A connection to one peer.
typedef struct ucrux_uct_ep ucrux_uct_ep;

// One transport on one device, driven by one worker.
typedef struct ucrux_uct_iface ucrux_uct_iface;

// A peer's key, unpacked for the interfaces of one domain.
typedef struct ucrux_uct_key ucrux_uct_key;

// One transport opened on one device.
typedef struct ucrux_uct_md ucrux_uct_md;

// A request to run when an endpoint can send again. It can be reused.
typedef struct ucrux_uct_pending ucrux_uct_pending;

// Memory that a domain knows.
typedef struct ucrux_uct_region ucrux_uct_region;

// One thread's progress engine. Callbacks run only in its progress calls, and when it is destroyed.
typedef struct ucrux_uct_worker ucrux_uct_worker;

// Wakes a worker of either layer, from any thread. It may outlive the worker.
typedef struct ucrux_waker ucrux_waker;

// The outcome of a call: negative for a failure.
typedef int32_t ucrux_status;

// How a context is made.
typedef struct ucrux_context_params {
  // The size of this struct.
  size_t size;
  // Strings such as `DC_NUM_DCI=4`, which override the environment.
  const char *const *settings;
  // How many there are.
  size_t setting_count;
} ucrux_context_params;

// How an operation is done. Each takes the fields that apply to it.
typedef struct ucrux_ucp_params {
  // The size of this struct.
  size_t size;
  // Where its one completion goes. Without a sink nobody hears when the buffer is free.
  const struct ucrux_ucp_sink *sink;
  // Comes back in the completion.
  void *context;
  // A `UCRUX_LEVEL_` value; by default, the context's.
  uint32_t level;
  // `UCRUX_FLAG_` flags.
  uint32_t flags;
  // A region that the buffer lies in, which spares registering it.
  const struct ucrux_ucp_region *region;
  // With `UCRUX_FLAG_DATA`, a word that travels beside the tag.
  uint64_t data;
  // The bits of the tag that a receive or probe ignores.
  uint64_t ignore;
  // The one peer that a receive or probe is for; by default, any.
  uint64_t source;
} ucrux_ucp_params;

// An active message. It and its bytes last until its handler returns.
typedef struct ucrux_ucp_am {
  // The size of this struct.
  size_t size;
  // The peer that sent it.
  uint64_t source;
  // The header word of `ucrux_ucp_am_send`.
  uint64_t word;
  // The header bytes of `ucrux_ucp_am_send_with`.
  const void *header;
  // Their length.
  size_t header_len;
  // Its body, or NULL if that is still at the sender.
  const void *data;
  // The body's length, wherever it is.
  size_t len;
  // NULL, unless the body is still at the sender. The handler then owns this claim, and gives it
  // to `ucrux_ucp_claim_recv` or `ucrux_ucp_claim_destroy`, now or later.
  struct ucrux_ucp_claim *claim;
} ucrux_ucp_am;

// What a program needs of the protocol layer.
typedef struct ucrux_ucp_context_params {
  // The size of this struct.
  size_t size;
  // How many peers a worker will have, if known.
  size_t expected_peers;
  // The `UCRUX_FEATURE_` flags that must work; by default, every kind of operation.
  uint32_t features;
  // The `UCRUX_LEVEL_` value of operations that name none; by default, `UCRUX_LEVEL_LOCAL`.
  uint32_t level;
  // The `UCRUX_API_VERSION` that the program was written for; by default, the first.
  uint32_t api_version;
  // Which of the configurations that `ucrux_ucp_query` lists to open, counting from the best at 0.
  uint32_t offer;
  // The `UCRUX_THREADING_` value that must be safe; by default, `UCRUX_THREADING_SINGLE`.
  uint64_t threading;
} ucrux_ucp_context_params;

// One configuration that meets a program's needs.
typedef struct ucrux_ucp_offer {
  // The size of this struct.
  size_t size;
  // All the `UCRUX_FEATURE_` flags that it has.
  uint64_t features;
  // Its transports and devices, such as `shm/memory,tcp/eth0`.
  const char *devices;
  // The `UCRUX_THREADING_` value that is safe.
  uint64_t threading;
} ucrux_ucp_offer;

// What an open context provides.
typedef struct ucrux_ucp_attributes {
  // The size of this struct.
  size_t size;
  // `UCRUX_FEATURE_` flags.
  uint64_t features;
  // The most bytes that an `inject` function takes.
  size_t max_inject;
  // The `UCRUX_THREADING_` value that is safe.
  uint64_t threading;
} ucrux_ucp_attributes;

// How an endpoint is connected.
typedef struct ucrux_ucp_ep_params {
  // The size of this struct.
  size_t size;
  // `UCRUX_EP_` flags.
  uint64_t flags;
  // What to show to a listener that asks for a token.
  const void *token;
  // Its length.
  size_t token_len;
} ucrux_ucp_ep_params;

// How a listener treats clients.
typedef struct ucrux_ucp_listener_params {
  // The size of this struct.
  size_t size;
  // Is given each new connection, and owns its endpoint. It may not be NULL.
  void (*accepted)(void *arg, struct ucrux_ucp_ep *ep);
  // May refuse a client by its address, before that.
  bool (*admit)(void *arg, const char *client);
  // The argument of both.
  void *arg;
  // What clients must show. It is not encrypted.
  const void *token;
  // Its length.
  size_t token_len;
} ucrux_ucp_listener_params;

// One piece of a list that is put or got.
typedef struct ucrux_ucp_page {
  // Its offset in the buffer.
  size_t local;
  // Its offset in the peer's region.
  uint64_t remote;
  // Its length.
  size_t len;
} ucrux_ucp_page;

// The end of one operation, or a message that a probe found.
typedef struct ucrux_ucp_completion {
  // The size of this struct.
  size_t size;
  // The operation's `context`.
  void *context;
  // How it ended.
  ucrux_status status;
  // Of a message: `UCRUX_FLAG_UNTAGGED`, `UCRUX_FLAG_DATA` and `UCRUX_FLAG_MORE`.
  uint32_t flags;
  // How many bytes moved.
  size_t len;
  // A message's length as sent, also when it was truncated.
  size_t message_len;
  // A message's tag.
  uint64_t tag;
  // The peer that sent a message.
  uint64_t source;
  // A message's data, or an atomic's old value.
  uint64_t data;
  // Where the bytes start, which tells apart the messages of `ucrux_ucp_recv_multi`.
  void *start;
} ucrux_ucp_completion;

// How a worker is made.
typedef struct ucrux_ucp_worker_params {
  // The size of this struct.
  size_t size;
  // How many sends, puts, gets and atomics may be unfinished; by default and at most, 268,435,456.
  size_t send_queue;
  // How many receives may be unfinished; by default, 268,435,456.
  size_t receive_queue;
} ucrux_ucp_worker_params;

// The size limits of one kind of operation. Zero means that the layout is lacking.
typedef struct ucrux_uct_limits {
  // Bytes in the short layout, an active message's header included.
  size_t max_short;
  // Bytes in the buffered layout.
  size_t max_bcopy;
  // Bytes in the zero-copy layout.
  size_t max_zcopy;
  // Pieces in the zero-copy layout.
  size_t max_iov;
} ucrux_uct_limits;

// What the interfaces of a domain can do.
typedef struct ucrux_uct_attributes {
  // The size of this struct.
  size_t size;
  // `UCRUX_CAP_` flags.
  uint64_t capabilities;
  // Those that also work on a peer's region that was registered, not allocated.
  uint64_t on_registered_memory;
  // Limits of active messages.
  struct ucrux_uct_limits am;
  // Limits of puts.
  struct ucrux_uct_limits put;
  // Limits of gets.
  struct ucrux_uct_limits get;
  // The longest header of a zero-copy active message.
  size_t max_am_header;
  // An estimate of a short message's one-way time, in seconds.
  double latency;
  // An estimate, in bytes per second.
  double bandwidth;
  // How many pieces one list may have.
  size_t max_list;
} ucrux_uct_attributes;

// One piece of an operation.
typedef struct ucrux_uct_iov {
  // Its first byte.
  void *start;
  // Its length.
  size_t len;
  // The region that it lies in, for a zero-copy operation. Otherwise it is ignored.
  const struct ucrux_uct_region *region;
} ucrux_uct_iov;

// One copy of a list.
typedef struct ucrux_uct_piece {
  // Its offset in the local bytes.
  size_t local;
  // Its offset in the peer's region.
  size_t remote;
  // Its length.
  size_t len;
} ucrux_uct_piece;

// Data in any layout, for `UCRUX_FLAG_GENERIC`. This struct is copied; `state` is in use until the
// operation completes. The callbacks may run inside any call on the worker, and must not call it.
// A negative status from either fails the operation. The peer's fails too only in a rendezvous.
typedef struct ucrux_ucp_generic {
  // The size of this struct.
  size_t size;
  // The first argument of both callbacks.
  void *state;
  // For a send or a put: writes the packed bytes from `offset` on to `into`, and lowers `*len`
  // if it stops short, at the end of an element. It writes at least one byte.
  ucrux_status (*pack)(void *state, size_t offset, void *into, size_t *len);
  // For a receive or a get: takes the packed bytes at `offset`, which may start and end inside
  // an element.
  ucrux_status (*unpack)(void *state, size_t offset, const void *data, size_t len);
} ucrux_ucp_generic;

// One part of a scatter list. The list itself is copied, and so is free when the call returns.
typedef struct ucrux_ucp_iov {
  // Its first byte.
  void *start;
  // Its length.
  size_t len;
  // A region that it lies in, or NULL.
  const struct ucrux_ucp_region *region;
} ucrux_ucp_iov;

// Done.
#define UCRUX_OK 0

// Started. It finishes in a later progress call.
#define UCRUX_IN_PROGRESS 1

// A bug in ucrux. The objects involved should be destroyed.
#define UCRUX_ERR_INTERNAL -1

// Nothing was sent. Progress and retry, or queue a pending request.
#define UCRUX_ERR_NO_RESOURCE -2

// There is work to do now, so there is nothing to wait for.
#define UCRUX_ERR_BUSY -3

// An argument is not valid for this call.
#define UCRUX_ERR_INVALID_ARGUMENT -4

// A length or an iov count is above the interface's limit.
#define UCRUX_ERR_TOO_LONG -5

// The transport lacks this operation, or lacks it on this memory.
#define UCRUX_ERR_UNSUPPORTED -6

// Memory, or a pool's share of it, ran out.
#define UCRUX_ERR_OUT_OF_MEMORY -7

// A limit of the system, such as open files or locked memory, was reached.
#define UCRUX_ERR_LIMIT_REACHED -8

// No such transport or device is available.
#define UCRUX_ERR_NO_DEVICE -9

// The address is malformed, or of another transport.
#define UCRUX_ERR_INVALID_ADDRESS -10

// The peer, address or key uses a format version that this release cannot read.
#define UCRUX_ERR_VERSION_MISMATCH -11

// Nothing answers at the address.
#define UCRUX_ERR_UNREACHABLE -12

// The remote key is malformed, unknown to the target, or revoked.
#define UCRUX_ERR_INVALID_KEY -13

// The access lies outside the region.
#define UCRUX_ERR_OUT_OF_RANGE -14

// An atomic's target is not aligned to its width.
#define UCRUX_ERR_MISALIGNED -15

// The region was not registered for this kind of access.
#define UCRUX_ERR_ACCESS_DENIED -16

// The operation, or its endpoint, was cancelled on this side.
#define UCRUX_ERR_CANCELED -17

// The object, or its parent, was closed on this side.
#define UCRUX_ERR_CLOSED -18

// The peer closed in good order.
#define UCRUX_ERR_PEER_CLOSED -19

// The peer died or broke the connection.
#define UCRUX_ERR_CONNECTION_RESET -20

// The peer did not answer within the deadline.
#define UCRUX_ERR_TIMED_OUT -21

// The peer sent something that the protocol forbids.
#define UCRUX_ERR_PROTOCOL -22

// A message was longer than the buffer that received it.
#define UCRUX_ERR_TRUNCATED -23

// A listener turned the connection down.
#define UCRUX_ERR_REJECTED -24

// The system or the device failed in some other way.
#define UCRUX_ERR_IO -25

// A link failed under an atomic, and its card cannot tell whether the atomic took effect.
#define UCRUX_ERR_OUTCOME_UNKNOWN -26

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The release of the library, such as `0.1.0`. The string is never freed.
const char *ucrux_version(void);

// Reads the environment, and starts logging as `LOG_LEVEL` and `LOG_FILE` say.
ucrux_status ucrux_context_create(const struct ucrux_context_params *params,
                                  struct ucrux_context **out);

// Destroys the handle. What was opened from it stays open.
void ucrux_context_destroy(struct ucrux_context *context);

// Calls `each` for every device of every transport. The strings last until it returns.
ucrux_status ucrux_context_devices(const struct ucrux_context *context,
                                   void (*each)(void *arg,
                                                const char *transport,
                                                const char *device,
                                                bool emulated),
                                   void *arg);

// What a status means. The string is never freed.
const char *ucrux_status_message(ucrux_status status);

// The cause of this thread's latest failed call, and its fix. It is valid until the next failure.
const char *ucrux_last_error(void);

// Calls `handler` with each active message for `id`; NULL removes it. The bytes last until it returns.
ucrux_status ucrux_ucp_set_am_handler(const struct ucrux_ucp_worker *worker,
                                      uint16_t id,
                                      void (*handler)(void *arg,
                                                      uint64_t source,
                                                      uint64_t header,
                                                      const void *data,
                                                      size_t len),
                                      void *arg);

// Sends a copy of a short active message now, or not at all. It has no completion.
ucrux_status ucrux_ucp_am_inject(const struct ucrux_ucp_ep *ep,
                                 uint16_t id,
                                 uint64_t header,
                                 const void *data,
                                 size_t len);

// Sends an active message of any size.
ucrux_status ucrux_ucp_am_send(const struct ucrux_ucp_ep *ep,
                               uint16_t id,
                               uint64_t header,
                               const void *data,
                               size_t len,
                               const struct ucrux_ucp_params *params);

// Like `ucrux_ucp_set_am_handler`, for a handler that also takes header bytes and rendezvous.
ucrux_status ucrux_ucp_set_am_recv_handler(const struct ucrux_ucp_worker *worker,
                                           uint16_t id,
                                           void (*handler)(void *arg,
                                                           const struct ucrux_ucp_am *message),
                                           void *arg);

// Sends an active message with a copy of up to `UCRUX_MAX_AM_HEADER` bytes for a header. A long
// body goes by rendezvous, so the peer must use `ucrux_ucp_set_am_recv_handler`.
ucrux_status ucrux_ucp_am_send_with(const struct ucrux_ucp_ep *ep,
                                    uint16_t id,
                                    const void *header,
                                    size_t header_len,
                                    const void *data,
                                    size_t len,
                                    const struct ucrux_ucp_params *params);

// Calls `each` with the configurations that meet `params`, best first; each lasts until it returns.
// If there is none, the error names the need that nothing met.
ucrux_status ucrux_ucp_query(const struct ucrux_context *context,
                             const struct ucrux_ucp_context_params *params,
                             void (*each)(void *arg, const struct ucrux_ucp_offer *offer),
                             void *arg);

// Opens a configuration that meets `params`: by default, every transport that the settings allow.
ucrux_status ucrux_ucp_context_create(const struct ucrux_context *context,
                                      const struct ucrux_ucp_context_params *params,
                                      struct ucrux_ucp_context **out);

// Fills in the context's attributes.
ucrux_status ucrux_ucp_context_query(const struct ucrux_ucp_context *context,
                                     struct ucrux_ucp_attributes *out);

// Destroys the handle. Its workers and regions stay open.
void ucrux_ucp_context_destroy(struct ucrux_ucp_context *context);

// Connects to a worker's address, without blocking. The endpoint can be used at once.
ucrux_status ucrux_ucp_ep_connect(const struct ucrux_ucp_worker *worker,
                                  const void *address,
                                  size_t len,
                                  const struct ucrux_ucp_ep_params *params,
                                  struct ucrux_ucp_ep **out);

// Connects to a listener at an address such as `node1:7000`. Only looking up a name blocks.
ucrux_status ucrux_ucp_ep_connect_socket(const struct ucrux_ucp_worker *worker,
                                         const char *address,
                                         const struct ucrux_ucp_ep_params *params,
                                         struct ucrux_ucp_ep **out);

// Makes a handle to the connection with `peer`, such as the source of a message, to answer on. It
// does not keep the connection open, so destroy it rather than closing it.
ucrux_status ucrux_ucp_ep_of_peer(const struct ucrux_ucp_worker *worker,
                                  uint64_t peer,
                                  struct ucrux_ucp_ep **out);

// Listens for clients at an address such as `0.0.0.0:7000`. Port 0 picks a free port.
ucrux_status ucrux_ucp_listener_create(const struct ucrux_ucp_worker *worker,
                                       const char *address,
                                       const struct ucrux_ucp_listener_params *params,
                                       struct ucrux_ucp_listener **out);

// The listener's port, or a negative status.
int32_t ucrux_ucp_listener_port(const struct ucrux_ucp_listener *listener);

// Stops listening. Connections stay open.
void ucrux_ucp_listener_destroy(struct ucrux_ucp_listener *listener);

// Destroys the handle, and completes once the accepted operations have finished and the connection
// has closed. After a failure the handle is destroyed all the same.
ucrux_status ucrux_ucp_ep_close(struct ucrux_ucp_ep *ep, const struct ucrux_ucp_params *params);

// Like `ucrux_ucp_ep_close`, without a completion.
void ucrux_ucp_ep_destroy(struct ucrux_ucp_ep *ep);

// Ends the connection without waiting for the peer. The handle must still be destroyed.
ucrux_status ucrux_ucp_ep_abort(const struct ucrux_ucp_ep *ep);

// `UCRUX_OK` while connected, `UCRUX_IN_PROGRESS` while connecting, or the cause of the end.
ucrux_status ucrux_ucp_ep_state(const struct ucrux_ucp_ep *ep);

// The number by which the worker knows the peer, or zero for no endpoint.
uint64_t ucrux_ucp_ep_peer(const struct ucrux_ucp_ep *ep);

// Copies a string that says which paths are used, and why the others lost. `len` counts its
// terminator, and works as in `ucrux_ucp_worker_address`.
ucrux_status ucrux_ucp_ep_paths(const struct ucrux_ucp_ep *ep, char *buffer, size_t *len);

// Completes once the earlier puts, gets and atomics have taken effect, and the earlier messages
// no longer depend on this process. So it waits for the peer to receive a long message.
ucrux_status ucrux_ucp_ep_flush(const struct ucrux_ucp_ep *ep,
                                const struct ucrux_ucp_params *params);

// Like `ucrux_ucp_ep_flush`, for the puts, gets and atomics alone. It waits for no receive.
ucrux_status ucrux_ucp_ep_flush_memory(const struct ucrux_ucp_ep *ep,
                                       const struct ucrux_ucp_params *params);

// Makes later operations take effect after earlier ones.
ucrux_status ucrux_ucp_ep_fence(const struct ucrux_ucp_ep *ep);

// Allocates zeroed bytes that the fastest paths can reach. `rights` is `UCRUX_ACCESS_` flags.
ucrux_status ucrux_ucp_region_allocate(const struct ucrux_ucp_context *context,
                                       size_t len,
                                       uint32_t rights,
                                       struct ucrux_ucp_region **out);

// Like `ucrux_ucp_region_allocate`, at `start`, which is page-aligned. It gives `UCRUX_ERR_BUSY` if
// something is mapped there.
ucrux_status ucrux_ucp_region_allocate_at(const struct ucrux_ucp_context *context,
                                          void *start,
                                          size_t len,
                                          uint32_t rights,
                                          struct ucrux_ucp_region **out);

// Maps and registers `len` bytes of the file `fd` from `offset`. Peers on this host map them too.
// The file must come from `memfd_create`, with the seal `F_SEAL_SHRINK`; `fd` stays the caller's.
ucrux_status ucrux_ucp_region_register_file(const struct ucrux_ucp_context *context,
                                            int fd,
                                            uint64_t offset,
                                            size_t len,
                                            uint32_t rights,
                                            struct ucrux_ucp_region **out);

// Registers the caller's bytes, which must stay valid until the region has been destroyed.
ucrux_status ucrux_ucp_region_register(const struct ucrux_ucp_context *context,
                                       void *start,
                                       size_t len,
                                       uint32_t rights,
                                       struct ucrux_ucp_region **out);

// The region's first byte, or NULL for no region.
void *ucrux_ucp_region_start(const struct ucrux_ucp_region *region);

// Copies the key for peers, as `ucrux_ucp_worker_address` copies an address.
ucrux_status ucrux_ucp_region_pack_key(const struct ucrux_ucp_region *region,
                                       void *buffer,
                                       size_t *len);

// Revokes the key and destroys the region. While an operation uses a registered region, this gives
// `UCRUX_ERR_BUSY` and the region stays: progress, and call again.
ucrux_status ucrux_ucp_region_destroy(struct ucrux_ucp_region *region);

// Reads a peer's packed key.
ucrux_status ucrux_ucp_key_unpack(const struct ucrux_ucp_ep *ep,
                                  const void *packed,
                                  size_t len,
                                  struct ucrux_ucp_key **out);

// Gives the first byte of the peer's region itself, mapped here until the key is destroyed. The peer
// must be on this host, and the region allocated or a file's; otherwise this gives
// `UCRUX_ERR_UNSUPPORTED`. Nothing checks accesses through it: keep to the region's rights, and end
// them before its owner destroys it.
ucrux_status ucrux_ucp_key_pointer(const struct ucrux_ucp_ep *ep,
                                   const struct ucrux_ucp_key *key,
                                   void **out);

// Destroys the key.
void ucrux_ucp_key_destroy(struct ucrux_ucp_key *key);

// Writes a copy of a few bytes now, or not at all. A flush tells when they are there.
ucrux_status ucrux_ucp_put_inject(const struct ucrux_ucp_ep *ep,
                                  const void *data,
                                  size_t len,
                                  const struct ucrux_ucp_key *key,
                                  uint64_t offset);

// Writes the buffer at `offset` in the peer's region.
ucrux_status ucrux_ucp_put(const struct ucrux_ucp_ep *ep,
                           const void *data,
                           size_t len,
                           const struct ucrux_ucp_key *key,
                           uint64_t offset,
                           const struct ucrux_ucp_params *params);

// Fills the buffer from `offset` in the peer's region.
ucrux_status ucrux_ucp_get(const struct ucrux_ucp_ep *ep,
                           void *into,
                           size_t len,
                           const struct ucrux_ucp_key *key,
                           uint64_t offset,
                           const struct ucrux_ucp_params *params);

// Writes a list of pages with one completion. Unless `notice` is NULL, an empty message with that
// tag follows once they are all there.
ucrux_status ucrux_ucp_put_pages(const struct ucrux_ucp_ep *ep,
                                 const void *data,
                                 size_t len,
                                 const struct ucrux_ucp_key *key,
                                 const struct ucrux_ucp_page *pages,
                                 size_t count,
                                 const uint64_t *notice,
                                 const struct ucrux_ucp_params *params);

// Like `ucrux_ucp_put_pages`, the other way.
ucrux_status ucrux_ucp_get_pages(const struct ucrux_ucp_ep *ep,
                                 void *into,
                                 size_t len,
                                 const struct ucrux_ucp_key *key,
                                 const struct ucrux_ucp_page *pages,
                                 size_t count,
                                 const uint64_t *notice,
                                 const struct ucrux_ucp_params *params);

// Applies a `UCRUX_ATOMIC_` operation to a word of `width` bytes. Its completion has the old value.
ucrux_status ucrux_ucp_atomic(const struct ucrux_ucp_ep *ep,
                              uint32_t op,
                              size_t width,
                              uint64_t operand,
                              uint64_t expected,
                              const struct ucrux_ucp_key *key,
                              uint64_t offset,
                              const struct ucrux_ucp_params *params);

// Applies the operation now, or not at all, and fetches nothing. A flush tells when it has been.
ucrux_status ucrux_ucp_atomic_inject(const struct ucrux_ucp_ep *ep,
                                     uint32_t op,
                                     size_t width,
                                     uint64_t operand,
                                     uint64_t expected,
                                     const struct ucrux_ucp_key *key,
                                     uint64_t offset);

// Sends a copy of a short message now, or not at all. It has no completion.
ucrux_status ucrux_ucp_inject(const struct ucrux_ucp_ep *ep,
                              uint64_t tag,
                              const void *data,
                              size_t len,
                              const struct ucrux_ucp_params *params);

// Sends a message of any size. Like every operation with a buffer, after `UCRUX_OK` it has exactly
// one completion, and until then the buffer must stay valid and be left alone. For the one exception,
// see `UCRUX_FLAG_IMMEDIATE`.
ucrux_status ucrux_ucp_send(const struct ucrux_ucp_ep *ep,
                            uint64_t tag,
                            const void *data,
                            size_t len,
                            const struct ucrux_ucp_params *params);

// Receives the oldest message that matches, now or when it comes.
ucrux_status ucrux_ucp_recv(const struct ucrux_ucp_worker *worker,
                            uint64_t tag,
                            void *into,
                            size_t len,
                            const struct ucrux_ucp_params *params);

// Receives messages one after another into the buffer, until less than `least` bytes are left. Each
// has a completion. The last lacks `UCRUX_FLAG_MORE`, and from then on the whole buffer is free.
ucrux_status ucrux_ucp_recv_multi(const struct ucrux_ucp_worker *worker,
                                  uint64_t tag,
                                  void *into,
                                  size_t len,
                                  size_t least,
                                  const struct ucrux_ucp_params *params);

// Completes the receive with this `context` as cancelled. If a message has matched it already, or
// there is none, this gives `UCRUX_IN_PROGRESS`.
ucrux_status ucrux_ucp_cancel(const struct ucrux_ucp_worker *worker, void *context);

// Describes the message that a receive would take now, or gives `UCRUX_IN_PROGRESS`. Unless `claim`
// is NULL, it also takes the message out of matching. It does not call progress.
ucrux_status ucrux_ucp_probe(const struct ucrux_ucp_worker *worker,
                             uint64_t tag,
                             const struct ucrux_ucp_params *params,
                             struct ucrux_ucp_completion *out,
                             struct ucrux_ucp_claim **claim);

// Discards the messages of `peer` that wait for a receive. Once the peer has ended, the rest of its
// stream goes too.
ucrux_status ucrux_ucp_discard_from(const struct ucrux_ucp_worker *worker, uint64_t peer);

// Receives a claimed message, and destroys the claim whatever the outcome.
ucrux_status ucrux_ucp_claim_recv(struct ucrux_ucp_claim *claim,
                                  void *into,
                                  size_t len,
                                  const struct ucrux_ucp_params *params);

// Discards a claimed message.
void ucrux_ucp_claim_destroy(struct ucrux_ucp_claim *claim);

// Makes a sink that calls `callback` with each completion, which lasts until it returns.
ucrux_status ucrux_ucp_sink_create_callback(void (*callback)(void *arg,
                                                             const struct ucrux_ucp_completion *completion),
                                            void *arg,
                                            struct ucrux_ucp_sink **out);

// Makes a sink that keeps completions. While `capacity` are unread, operations that name it get
// `UCRUX_ERR_NO_RESOURCE`; none is ever lost.
ucrux_status ucrux_ucp_sink_create_queue(size_t capacity, struct ucrux_ucp_sink **out);

// Takes a queue's oldest completion, or gives `UCRUX_IN_PROGRESS`. It does not call progress.
ucrux_status ucrux_ucp_sink_pop(const struct ucrux_ucp_sink *sink,
                                struct ucrux_ucp_completion *out);

// Destroys the handle. A callback still runs for operations that are under way.
void ucrux_ucp_sink_destroy(struct ucrux_ucp_sink *sink);

// Appends a buffer of any size to the stream. A long one completes only as the peer receives it.
ucrux_status ucrux_ucp_stream_send(const struct ucrux_ucp_ep *ep,
                                   const void *data,
                                   size_t len,
                                   const struct ucrux_ucp_params *params);

// Receives the stream's next bytes: one or more, as soon as there are any. The completion's `len`
// counts them, also beside an error. The stream's end is `UCRUX_ERR_PEER_CLOSED`.
ucrux_status ucrux_ucp_stream_recv(const struct ucrux_ucp_ep *ep,
                                   void *into,
                                   size_t len,
                                   const struct ucrux_ucp_params *params);

// Lists up to `room` peers whose streams have bytes that no receive has taken. Returns how many,
// or a negative status. It does not call progress.
int32_t ucrux_ucp_stream_poll(const struct ucrux_ucp_worker *worker, uint64_t *peers, size_t room);

// Makes a worker with an interface on each transport.
ucrux_status ucrux_ucp_worker_create(const struct ucrux_ucp_context *context,
                                     const struct ucrux_ucp_worker_params *params,
                                     struct ucrux_ucp_worker **out);

// Closes the worker, and completes its unfinished operations as cancelled.
// Their callbacks get `UCRUX_ERR_CLOSED` from it. Inside one of its callbacks,
// it takes effect as progress returns.
void ucrux_ucp_worker_destroy(struct ucrux_ucp_worker *worker);

// Copies the address for peers to `buffer`, which has room for `*len` bytes. Sets `*len` to the
// address's length, also when that is too long.
ucrux_status ucrux_ucp_worker_address(const struct ucrux_ucp_worker *worker,
                                      void *buffer,
                                      size_t *len);

// Calls `handler` once for each peer that fails, and with `UCRUX_ERR_PEER_CLOSED` for each that
// closes in good order. NULL ignores them.
ucrux_status ucrux_ucp_worker_set_error_handler(const struct ucrux_ucp_worker *worker,
                                                void (*handler)(void *arg,
                                                                uint64_t peer,
                                                                ucrux_status cause),
                                                void *arg);

// Does `ucrux_ucp_ep_flush` for every peer, and completes once, with the first error.
ucrux_status ucrux_ucp_worker_flush(const struct ucrux_ucp_worker *worker,
                                    const struct ucrux_ucp_params *params);

// Does `ucrux_ucp_ep_flush_memory` for every peer, and completes once, with the first error.
ucrux_status ucrux_ucp_worker_flush_memory(const struct ucrux_ucp_worker *worker,
                                           const struct ucrux_ucp_params *params);

// Reads a counter, such as `rendezvous`.
ucrux_status ucrux_ucp_worker_counter(const struct ucrux_ucp_worker *worker,
                                      const char *name,
                                      uint64_t *value);

// Runs the worker's callbacks. Returns how many things happened, or a negative status.
int32_t ucrux_ucp_worker_progress(struct ucrux_ucp_worker *worker);

// The descriptor that arming prepares, or a negative status. Only poll it for reading.
int ucrux_ucp_worker_fd(const struct ucrux_ucp_worker *worker);

// Makes the descriptor readable at the next event. After `UCRUX_ERR_BUSY`, progress instead.
ucrux_status ucrux_ucp_worker_arm(const struct ucrux_ucp_worker *worker);

// Sleeps until there may be work, for at most `milliseconds` unless that is negative.
ucrux_status ucrux_ucp_worker_wait(const struct ucrux_ucp_worker *worker, int64_t milliseconds);

// Makes a waker for the worker.
ucrux_status ucrux_ucp_worker_waker(const struct ucrux_ucp_worker *worker,
                                    struct ucrux_waker **out);

// Makes a completion. Unless NULL, `callback` runs each time the last operation finishes,
// with the first error since its previous run.
ucrux_status ucrux_uct_completion_create(void (*callback)(void *arg, ucrux_status status),
                                         void *arg,
                                         struct ucrux_uct_completion **out);

// Destroys the handle. The callback still runs for operations that are under way.
void ucrux_uct_completion_destroy(struct ucrux_uct_completion *done);

// `UCRUX_IN_PROGRESS` while operations are outstanding; then their first error, which it forgets.
ucrux_status ucrux_uct_completion_test(const struct ucrux_uct_completion *done);

// Gives the old value that the latest fetching atomic read after returning `UCRUX_IN_PROGRESS`.
ucrux_status ucrux_uct_completion_fetched(const struct ucrux_uct_completion *done, uint64_t *old);

// Copies the first `len` bytes that the latest short get read after returning `UCRUX_IN_PROGRESS`.
ucrux_status ucrux_uct_completion_reply(const struct ucrux_uct_completion *done,
                                        void *into,
                                        size_t len);

// Makes a request. `run` returns a `UCRUX_STEP_` value. If its `status` is negative, the endpoint
// has ended and may have been destroyed, and this is the request's last turn.
ucrux_status ucrux_uct_pending_create(uint32_t (*run)(void *arg, ucrux_status status),
                                      void *arg,
                                      struct ucrux_uct_pending **out);

// Whether the request is in a queue, as it is while it runs too.
bool ucrux_uct_pending_is_queued(const struct ucrux_uct_pending *request);

// Destroys the handle. A request that is queued still runs.
void ucrux_uct_pending_destroy(struct ucrux_uct_pending *request);

// Connects to a peer's interface, without blocking. Needs `UCRUX_CAP_CONNECT_TO_IFACE`.
ucrux_status ucrux_uct_ep_connect(const struct ucrux_uct_iface *iface,
                                  const void *address,
                                  size_t len,
                                  struct ucrux_uct_ep **out);

// Makes one endpoint of a pair. Needs `UCRUX_CAP_CONNECT_TO_ENDPOINT`.
ucrux_status ucrux_uct_ep_create(const struct ucrux_uct_iface *iface, struct ucrux_uct_ep **out);

// Copies the address of one endpoint of a pair, as `ucrux_uct_iface_address` does.
ucrux_status ucrux_uct_ep_address(const struct ucrux_uct_ep *ep, void *buffer, size_t *len);

// Connects one endpoint of a pair to the other.
ucrux_status ucrux_uct_ep_connect_to(const struct ucrux_uct_ep *ep,
                                     const void *address,
                                     size_t len);

// Closes the endpoint. Accepted messages are still delivered, and other operations still complete.
void ucrux_uct_ep_destroy(struct ucrux_uct_ep *ep);

// `UCRUX_OK` while connected, `UCRUX_IN_PROGRESS` while connecting, or the cause of the end.
ucrux_status ucrux_uct_ep_state(const struct ucrux_uct_ep *ep);

// Stores a pointer with the endpoint, for an error handler to find its owner by.
ucrux_status ucrux_uct_ep_set_user_data(const struct ucrux_uct_ep *ep, void *value);

// The stored pointer, which is NULL at first and for no endpoint.
void *ucrux_uct_ep_user_data(const struct ucrux_uct_ep *ep);

// Reads a counter, such as `pending`.
ucrux_status ucrux_uct_ep_counter(const struct ucrux_uct_ep *ep, const char *name, uint64_t *value);

// Finishes once all earlier operations have. `done` may be NULL, here and elsewhere.
ucrux_status ucrux_uct_ep_flush(const struct ucrux_uct_ep *ep,
                                const struct ucrux_uct_completion *done);

// Gives up on the earlier operations, and finishes once their memory can no longer be touched.
ucrux_status ucrux_uct_ep_cancel(const struct ucrux_uct_ep *ep,
                                 const struct ucrux_uct_completion *done);

// Makes later operations take effect after earlier ones.
ucrux_status ucrux_uct_ep_fence(const struct ucrux_uct_ep *ep);

// Probes the peer now.
ucrux_status ucrux_uct_ep_check(const struct ucrux_uct_ep *ep);

// Queues a request. `UCRUX_ERR_BUSY` means that the endpoint can send now, so do that instead.
ucrux_status ucrux_uct_ep_pending_add(const struct ucrux_uct_ep *ep,
                                      const struct ucrux_uct_pending *request);

// Removes the queued requests without running them.
ucrux_status ucrux_uct_ep_pending_purge(const struct ucrux_uct_ep *ep);

// Opens an interface on a domain.
ucrux_status ucrux_uct_iface_open(const struct ucrux_uct_worker *worker,
                                  const struct ucrux_uct_md *md,
                                  struct ucrux_uct_iface **out);

// Closes the interface and its endpoints, whose handles must still be destroyed.
void ucrux_uct_iface_destroy(struct ucrux_uct_iface *iface);

// Copies the address for peers to `buffer`, which has room for `*len` bytes. Sets `*len` to the
// address's length, also when that is too long.
ucrux_status ucrux_uct_iface_address(const struct ucrux_uct_iface *iface,
                                     void *buffer,
                                     size_t *len);

// `UCRUX_OK` if the interface at a peer's address is within reach. It sends nothing.
ucrux_status ucrux_uct_iface_check_reachable(const struct ucrux_uct_iface *iface,
                                             const void *address,
                                             size_t len);

// Calls `handler` with each message for `id`; NULL removes it. The bytes last until it returns.
ucrux_status ucrux_uct_iface_set_am_handler(const struct ucrux_uct_iface *iface,
                                            uint8_t id,
                                            void (*handler)(void *arg, const void *data, size_t len),
                                            void *arg);

// Calls `handler` once for each endpoint that fails, and with `UCRUX_ERR_PEER_CLOSED` for each
// whose peer closes in good order. NULL ignores them.
ucrux_status ucrux_uct_iface_set_error_handler(const struct ucrux_uct_iface *iface,
                                               void (*handler)(void *arg,
                                                               struct ucrux_uct_ep *ep,
                                                               ucrux_status cause),
                                               void *arg);

// `UCRUX_OK` once every accepted operation has finished; until then `UCRUX_IN_PROGRESS`.
ucrux_status ucrux_uct_iface_flush(const struct ucrux_uct_iface *iface);

// Fences every endpoint.
ucrux_status ucrux_uct_iface_fence(const struct ucrux_uct_iface *iface);

// Reads a counter, such as `am_sent`.
ucrux_status ucrux_uct_iface_counter(const struct ucrux_uct_iface *iface,
                                     const char *name,
                                     uint64_t *value);

// Opens a transport on a device, such as `shm` on `memory`.
ucrux_status ucrux_uct_md_open(const struct ucrux_context *context,
                               const char *transport,
                               const char *device,
                               struct ucrux_uct_md **out);

// Destroys the handle. The domain stays open for its interfaces, regions and keys.
void ucrux_uct_md_destroy(struct ucrux_uct_md *md);

// Fills in the domain's attributes.
ucrux_status ucrux_uct_md_query(const struct ucrux_uct_md *md, struct ucrux_uct_attributes *out);

// Allocates zeroed bytes on which every operation works. `rights` is `UCRUX_ACCESS_` flags.
ucrux_status ucrux_uct_region_allocate(const struct ucrux_uct_md *md,
                                       size_t len,
                                       uint32_t rights,
                                       struct ucrux_uct_region **out);

// Registers the caller's bytes, which must stay valid until the region has been destroyed.
ucrux_status ucrux_uct_region_register(const struct ucrux_uct_md *md,
                                       void *start,
                                       size_t len,
                                       uint32_t rights,
                                       struct ucrux_uct_region **out);

// The region's first byte, or NULL for no region.
void *ucrux_uct_region_start(const struct ucrux_uct_region *region);

// Copies the key for peers to `buffer`, which has room for `*len` bytes. Sets `*len` to the key's
// length, also when that is too long.
ucrux_status ucrux_uct_region_pack_key(const struct ucrux_uct_region *region,
                                       void *buffer,
                                       size_t *len);

// Revokes the key and destroys the region. While an operation uses a registered region, this gives
// `UCRUX_ERR_BUSY` and the region stays: progress, and call again.
ucrux_status ucrux_uct_region_destroy(struct ucrux_uct_region *region);

// Reads a peer's packed key.
ucrux_status ucrux_uct_key_unpack(const struct ucrux_uct_md *md,
                                  const void *packed,
                                  size_t len,
                                  struct ucrux_uct_key **out);

// Destroys the key.
void ucrux_uct_key_destroy(struct ucrux_uct_key *key);

// Sends `header`, as eight little-endian bytes, and a copy of the payload.
ucrux_status ucrux_uct_am_short(const struct ucrux_uct_ep *ep,
                                uint8_t id,
                                uint64_t header,
                                const void *payload,
                                size_t len);

// Sends a copy of the pieces as one message.
ucrux_status ucrux_uct_am_bcopy(const struct ucrux_uct_ep *ep,
                                uint8_t id,
                                const struct ucrux_uct_iov *iov,
                                size_t count);

// Sends a copy of the header, and then the pieces from where they are, as one message.
ucrux_status ucrux_uct_am_zcopy(const struct ucrux_uct_ep *ep,
                                uint8_t id,
                                const void *header,
                                size_t header_len,
                                const struct ucrux_uct_iov *iov,
                                size_t count,
                                const struct ucrux_uct_completion *done);

// Writes a copy of the bytes at `offset` in the peer's region. A flush tells when they are there.
ucrux_status ucrux_uct_put_short(const struct ucrux_uct_ep *ep,
                                 const void *data,
                                 size_t len,
                                 const struct ucrux_uct_key *key,
                                 size_t offset);

// Writes a copy of the pieces, one after another.
ucrux_status ucrux_uct_put_bcopy(const struct ucrux_uct_ep *ep,
                                 const struct ucrux_uct_iov *iov,
                                 size_t count,
                                 const struct ucrux_uct_key *key,
                                 size_t offset);

// Writes the pieces from where they are.
ucrux_status ucrux_uct_put_zcopy(const struct ucrux_uct_ep *ep,
                                 const struct ucrux_uct_iov *iov,
                                 size_t count,
                                 const struct ucrux_uct_key *key,
                                 size_t offset,
                                 const struct ucrux_uct_completion *done);

// Reads a few bytes: into `into` after `UCRUX_OK`, or later through `ucrux_uct_completion_reply` on
// `done`, which may not be NULL.
ucrux_status ucrux_uct_get_short(const struct ucrux_uct_ep *ep,
                                 void *into,
                                 size_t len,
                                 const struct ucrux_uct_key *key,
                                 size_t offset,
                                 const struct ucrux_uct_completion *done);

// Fills `into`, which need not be registered, and must stay valid until the operation finishes.
ucrux_status ucrux_uct_get_bcopy(const struct ucrux_uct_ep *ep,
                                 void *into,
                                 size_t len,
                                 const struct ucrux_uct_key *key,
                                 size_t offset,
                                 const struct ucrux_uct_completion *done);

// Fills the pieces in place.
ucrux_status ucrux_uct_get_zcopy(const struct ucrux_uct_ep *ep,
                                 const struct ucrux_uct_iov *iov,
                                 size_t count,
                                 const struct ucrux_uct_key *key,
                                 size_t offset,
                                 const struct ucrux_uct_completion *done);

// Writes pieces that are scattered on both sides, as one operation. Needs `UCRUX_CAP_LISTS`.
ucrux_status ucrux_uct_put_list(const struct ucrux_uct_ep *ep,
                                const struct ucrux_uct_iov *local,
                                const struct ucrux_uct_key *key,
                                const struct ucrux_uct_piece *pieces,
                                size_t count,
                                const struct ucrux_uct_completion *done);

// Like `ucrux_uct_put_list`, the other way.
ucrux_status ucrux_uct_get_list(const struct ucrux_uct_ep *ep,
                                const struct ucrux_uct_iov *local,
                                const struct ucrux_uct_key *key,
                                const struct ucrux_uct_piece *pieces,
                                size_t count,
                                const struct ucrux_uct_completion *done);

// Applies a `UCRUX_ATOMIC_` operation to a word of `width` bytes. A flush tells when it has been.
ucrux_status ucrux_uct_atomic(const struct ucrux_uct_ep *ep,
                              uint32_t op,
                              size_t width,
                              uint64_t operand,
                              uint64_t expected,
                              const struct ucrux_uct_key *key,
                              size_t offset);

// The same, and gives the old value: in `*old` after `UCRUX_OK`, or later through `done`, which
// may not be NULL.
ucrux_status ucrux_uct_atomic_fetch(const struct ucrux_uct_ep *ep,
                                    uint32_t op,
                                    size_t width,
                                    uint64_t operand,
                                    uint64_t expected,
                                    const struct ucrux_uct_key *key,
                                    size_t offset,
                                    uint64_t *old,
                                    const struct ucrux_uct_completion *done);

// Makes a worker with no interfaces.
ucrux_status ucrux_uct_worker_create(const struct ucrux_context *context,
                                     struct ucrux_uct_worker **out);

// Closes the worker's interfaces, and completes their unfinished operations as cancelled.
// Their callbacks get `UCRUX_ERR_CLOSED` from it. Inside one of its callbacks,
// it takes effect as progress returns.
void ucrux_uct_worker_destroy(struct ucrux_uct_worker *worker);

// Runs the worker's callbacks. Returns how many things happened, or a negative status.
int32_t ucrux_uct_worker_progress(struct ucrux_uct_worker *worker);

// The descriptor that arming prepares, or a negative status. Only poll it for reading.
int ucrux_uct_worker_fd(const struct ucrux_uct_worker *worker);

// Makes the descriptor readable at the next event. After `UCRUX_ERR_BUSY`, progress instead.
ucrux_status ucrux_uct_worker_arm(const struct ucrux_uct_worker *worker);

// Sleeps until there may be work, for at most `milliseconds` unless that is negative.
ucrux_status ucrux_uct_worker_wait(const struct ucrux_uct_worker *worker, int64_t milliseconds);

// Makes a waker for the worker.
ucrux_status ucrux_uct_worker_waker(const struct ucrux_uct_worker *worker,
                                    struct ucrux_waker **out);

// Ends the worker's sleep or, if it is awake, prevents its next one.
ucrux_status ucrux_waker_wake(const struct ucrux_waker *waker);

// Destroys the waker.
void ucrux_waker_destroy(struct ucrux_waker *waker);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* UCRUX_H */

/* These are called for every message, and are faster without the linker's stub. */
#if defined(__GNUC__) && !defined(__clang__)
extern __typeof__(ucrux_ucp_send) ucrux_ucp_send __attribute__((noplt));
extern __typeof__(ucrux_ucp_recv) ucrux_ucp_recv __attribute__((noplt));
extern __typeof__(ucrux_ucp_worker_progress) ucrux_ucp_worker_progress __attribute__((noplt));
#endif
