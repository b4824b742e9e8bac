/*
 * A UCX worker with one peer, behind calls that need none of UCX's types. src/measure/ucx.rs loads it.
 *
 * A call that returns a string returns NULL, or what went wrong.
 */

#include <stdlib.h>
#include <ucp/api/ucp.h>

#define TRY(call) do { ucs_status_t status_ = (call); if (status_ != UCS_OK) return ucs_status_string(status_); } while (0)

/* The operations of one direction that have not ended, and how the last one to fail did. */
struct tally {
	size_t pending;
	ucs_status_t failure;
};

struct port {
	ucp_context_h context;
	ucp_worker_h worker;
	ucp_address_t *address;
	ucp_ep_h peer;
	ucp_mem_h window;
	void *packed_key;
	ucp_rkey_h peer_key;
	struct tally transmits, receives;
};

static void on_end(void *request, ucs_status_t status, void *user_data)
{
	struct tally *tally = user_data;

	tally->pending--;
	if (status != UCS_OK)
		tally->failure = status;
	ucp_request_free(request);
}

static void on_message(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *tally)
{
	(void) info;
	on_end(request, status, tally);
}

#define COUNTED (UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA)

static ucp_request_param_t transmit(struct port *port)
{
	return (ucp_request_param_t) { .op_attr_mask = COUNTED, .cb.send = on_end, .user_data = &port->transmits };
}

/* An operation that ended within its call has no request, and gets no callback. */
static const char *count(struct tally *tally, ucs_status_ptr_t request)
{
	if (UCS_PTR_IS_ERR(request))
		return ucs_status_string(UCS_PTR_STATUS(request));
	tally->pending += request != NULL;
	return NULL;
}

static const char *finish(struct port *port, struct tally *tally)
{
	while (tally->pending)
		ucp_worker_progress(port->worker);
	TRY(tally->failure);
	return NULL;
}

/* The port lasts as long as the process. */
const char *port_open(int thread_safe, struct port **out)
{
	ucp_params_t features = {
		.field_mask = UCP_PARAM_FIELD_FEATURES,
		.features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64,
	};
	ucp_worker_params_t wanted = {
		.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
		.thread_mode = thread_safe ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE,
	};
	ucp_worker_attr_t granted = { .field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE };
	struct port *port = *out = calloc(1, sizeof *port);

	if (!port)
		return "out of memory";
	TRY(ucp_init(&features, NULL, &port->context));
	TRY(ucp_worker_create(port->context, &wanted, &port->worker));
	TRY(ucp_worker_query(port->worker, &granted));
	return granted.thread_mode == wanted.thread_mode ? NULL : "this build lacks the thread mode";
}

const char *port_name(struct port *port, void **name, size_t *len)
{
	TRY(ucp_worker_get_address(port->worker, &port->address, len));
	*name = port->address;
	return NULL;
}

/* Opens `len` bytes at `*start` to the peer. If that is NULL, UCX allocates them. */
const char *port_expose(struct port *port, void **start, size_t len, void **key, size_t *key_len)
{
	ucp_mem_map_params_t range = {
		.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
		.address = *start,
		.length = len,
		.flags = *start ? 0 : UCP_MEM_MAP_ALLOCATE,
	};
	ucp_mem_attr_t mapped = { .field_mask = UCP_MEM_ATTR_FIELD_ADDRESS };

	TRY(ucp_mem_map(port->context, &range, &port->window));
	TRY(ucp_mem_query(port->window, &mapped));
	TRY(ucp_rkey_pack(port->context, port->window, &port->packed_key, key_len));
	if (!*start)
		*start = mapped.address;
	*key = port->packed_key;
	return NULL;
}

/* `key` is NULL if the peer exposes nothing. */
const char *port_connect(struct port *port, const void *name, const void *key)
{
	ucp_ep_params_t peer = { .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = name };

	TRY(ucp_ep_create(port->worker, &peer, &port->peer));
	if (key)
		TRY(ucp_ep_rkey_unpack(port->peer, key, &port->peer_key));
	return NULL;
}

const char *port_send(struct port *port, void *data, size_t len, uint64_t tag)
{
	ucp_request_param_t how = transmit(port);

	return count(&port->transmits, ucp_tag_send_nbx(port->peer, data, len, tag, &how));
}

const char *port_receive(struct port *port, void *data, size_t len, uint64_t tag)
{
	ucp_request_param_t how = { .op_attr_mask = COUNTED, .cb.recv = on_message, .user_data = &port->receives };

	return count(&port->receives, ucp_tag_recv_nbx(port->worker, data, len, tag, UINT64_MAX, &how));
}

const char *port_write(struct port *port, void *data, size_t len, uint64_t address)
{
	ucp_request_param_t how = transmit(port);

	return count(&port->transmits, ucp_put_nbx(port->peer, data, len, address, port->peer_key, &how));
}

const char *port_read(struct port *port, void *data, size_t len, uint64_t address)
{
	ucp_request_param_t how = transmit(port);

	return count(&port->transmits, ucp_get_nbx(port->peer, data, len, address, port->peer_key, &how));
}

/* Adds one to the `len` bytes at `address`, which are 8. */
const char *port_fetch_add(struct port *port, void *result, size_t len, uint64_t address)
{
	static const uint64_t one = 1;
	ucp_request_param_t how = transmit(port);

	how.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
	how.datatype = ucp_dt_make_contig(len);
	how.reply_buffer = result;
	return count(&port->transmits,
		     ucp_atomic_op_nbx(port->peer, UCP_ATOMIC_OP_ADD, &one, 1, address, port->peer_key, &how));
}

const char *port_finish_transmits(struct port *port)
{
	return finish(port, &port->transmits);
}

const char *port_finish_receives(struct port *port)
{
	return finish(port, &port->receives);
}

const char *port_flush(struct port *port)
{
	ucp_request_param_t how = transmit(port);
	const char *error = count(&port->transmits, ucp_ep_flush_nbx(port->peer, &how));

	return error ? error : finish(port, &port->transmits);
}

const char *port_progress(struct port *port)
{
	ucp_worker_progress(port->worker);
	return NULL;
}
