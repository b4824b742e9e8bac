// Hooks on opening a device and on making its objects. A queue gets exactly the room that was asked for.
#include "internal.h"
#include <dlfcn.h>
#include <errno.h>
#include <sys/param.h>

// The buffers of a command and of its answer, which the hooks pass on.
#define BUFFERS void *command, size_t command_size, void *answer, size_t answer_size
#define PASSED command, command_size, answer, answer_size

// A library that came by dlopen is not among those that RTLD_NEXT searches.
void *from_libibverbs(const char *name)
{
    int saved = errno;
    void *library = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD), *function = library ? dlsym(library, name) : NULL;
    if (!function)
        violation("libibverbs has no %s", name);
    errno = saved;
    return function;
}

struct ibv_context *verbs_open_device(struct ibv_device *device, void *private_data)
{
    REAL(verbs_open_device);
    struct ibv_context *context = real(device, private_data);
    if (context)
        patch_operations(&context->ops);
    return context;
}

static void lower(int *value, unsigned limit)
{
    *value = MIN((unsigned)*value, limit);
}

int ibv_cmd_query_device_any(void *context, void *input, struct ibv_device_attr *device, size_t size, void *answer,
                             size_t *answer_size)
{
    REAL(ibv_cmd_query_device_any);
    int status = real(context, input, device, size, answer, answer_size);
    if (status || !device)
        return status;
    lower(&device->max_qp_wr, shim_profile.depth);
    lower(&device->max_srq_wr, shim_profile.depth);
    lower(&device->max_sge, shim_profile.elements);
    lower(&device->max_srq_sge, shim_profile.elements);
    lower(&device->max_sge_rd, shim_profile.read_elements);
    lower(&device->max_qp_rd_atom, shim_profile.reads);
    lower(&device->max_qp_init_rd_atom, shim_profile.reads);
    if (!shim_profile.shared_receives)
        device->max_srq = device->max_srq_wr = device->max_srq_sge = 0;
    if (!shim_profile.atomics)
        device->atomic_cap = IBV_ATOMIC_NONE;
    return 0;
}

int ibv_cmd_reg_mr(void *domain, void *start, size_t length, uint64_t base, int access, struct ibv_mr *region, BUFFERS)
{
    REAL(ibv_cmd_reg_mr);
    COUNT(registrations, 1);
    int status = real(domain, start, length, base, access, region, PASSED);
    if (!status && shim_counts)
        note_region(region->lkey, (uintptr_t)start - base);
    return status;
}

static int refusal(struct ibv_qp_init_attr *wanted)
{
    struct ibv_qp_cap *room = &wanted->cap;
    if (room->max_inline_data > shim_profile.inline_size ||
        MAX(room->max_send_sge, wanted->srq ? 0 : room->max_recv_sge) > shim_profile.elements)
        return EINVAL;
    if (shim_profile.silent) {
        room->max_send_wr = MIN(room->max_send_wr, shim_profile.depth);
        room->max_recv_wr = MIN(room->max_recv_wr, shim_profile.depth);
    }
    bool fits = shim_profile.fits ? shim_profile.fits(wanted) : room->max_send_wr <= shim_profile.depth;
    return fits && (wanted->srq || room->max_recv_wr <= shim_profile.depth) ? 0 : shim_profile.too_deep;
}

int ibv_cmd_create_qp(void *domain, struct ibv_qp *pair, struct ibv_qp_init_attr *wanted, BUFFERS)
{
    REAL(ibv_cmd_create_qp);
    int status = refusal(wanted);
    if (status)
        return shim_profile.silent ? status : (errno = status);
    struct ibv_qp_cap room = wanted->cap;
    if ((status = real(domain, pair, wanted, PASSED)))
        return status;
    // The driver takes its limits on elements and inline data from here.
    wanted->cap = room;
    COUNT(queue_pairs, 1);
    track(pair, SENDS, room.max_send_wr, wanted->sq_sig_all);
    track(pair, RECEIVES, wanted->srq ? 0 : room.max_recv_wr, true);
    return 0;
}

int ibv_cmd_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *wanted, int mask, void *command, size_t command_size)
{
    REAL(ibv_cmd_modify_qp);
    if ((mask & IBV_QP_MAX_QP_RD_ATOMIC && wanted->max_rd_atomic > shim_profile.reads) ||
        (mask & IBV_QP_MAX_DEST_RD_ATOMIC && wanted->max_dest_rd_atomic > shim_profile.reads))
        return errno = EINVAL;
    int status = real(pair, wanted, mask, command, command_size);
    if (!status && mask & IBV_QP_STATE && wanted->qp_state == IBV_QPS_RESET)
        reset(pair);
    return status;
}

int ibv_cmd_create_srq(void *domain, struct ibv_srq *queue, struct ibv_srq_init_attr *wanted, BUFFERS)
{
    REAL(ibv_cmd_create_srq);
    struct ibv_srq_attr room = wanted->attr;
    if (!shim_profile.shared_receives)
        return errno = EOPNOTSUPP;
    if (room.max_wr > shim_profile.depth || room.max_sge > shim_profile.elements)
        return errno = EINVAL;
    int status = real(domain, queue, wanted, PASSED);
    if (!status)
        wanted->attr = room, track(queue, RECEIVES, room.max_wr, true);
    return status;
}

// rxe's own queue is deeper, so that an overrun can be seen there.
static int with_margin(int depth)
{
    enum { RXE_MOST = 32767 };
    return depth > 0 && depth < RXE_MOST ? MIN(depth + 256, RXE_MOST) : depth;
}

int ibv_cmd_create_cq(void *context, int depth, void *channel, int vector, struct ibv_cq *queue, BUFFERS)
{
    REAL(ibv_cmd_create_cq);
    int status = real(context, with_margin(depth), channel, vector, queue, PASSED);
    if (!status)
        track(queue, COMPLETIONS, queue->cqe = depth, true);
    return status;
}

int ibv_cmd_resize_cq(struct ibv_cq *queue, int depth, BUFFERS)
{
    REAL(ibv_cmd_resize_cq);
    int status = real(queue, with_margin(depth), PASSED);
    if (!status)
        resize(queue, queue->cqe = depth);
    return status;
}

int ibv_cmd_destroy_cq(struct ibv_cq *queue)
{
    REAL(ibv_cmd_destroy_cq);
    int status = real(queue);
    if (!status)
        forget(queue);
    return status;
}

// These objects post and poll past the context's table, so they would go unchecked.

int ibv_cmd_create_qp_ex2(void)
{
    violation("extended queue pairs are not modelled");
}

int ibv_cmd_create_cq_ex(void)
{
    violation("extended completion queues are not modelled");
}
