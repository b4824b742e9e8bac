// Hooks on the C library: librdmacm's commands, rxe's doorbell, and the clocks.
#include "internal.h"
#include <dlfcn.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <time.h>
#include <unistd.h>

#define NEXT(name) \
    static typeof(&name) next; \
    if (!next) \
    next = dlsym(RTLD_NEXT, #name)

struct counts *shim_counts;
struct faults shim_faults;

// The commands and their layouts are those of <rdma/rdma_user_cm.h>.
ssize_t write(int descriptor, const void *data, size_t length)
{
    enum { RESOLVE_ROUTE = 4, GET_EVENT = 12, SET_OPTION = 14 };
    NEXT(write);
    const uint32_t *words = data;
    COUNT(doorbells, posting);
    if (!shim_counts || posting || length < 16 || length >= 1024 || (words[1] & 0xffff) != length - 8)
        return next(descriptor, data, length);
    if (words[0] == SET_OPTION && shim_faults.no_ack_timeout && words[5] == RDMA_OPTION_ID &&
        words[6] == RDMA_OPTION_ID_ACK_TIMEOUT) {
        errno = ENOSYS;
        return -1;
    }
    ssize_t result = next(descriptor, data, length);
    COUNT(routes, words[0] == RESOLVE_ROUTE);
    if (words[0] == GET_EVENT && result > 0 && shim_faults.lost_routes) {
        uint32_t *event = (uint32_t *)(words[2] | (uint64_t)words[3] << 32);
        if (event[3] == RDMA_CM_EVENT_ROUTE_RESOLVED) {
            shim_faults.lost_routes--;
            event[3] = RDMA_CM_EVENT_ROUTE_ERROR, event[4] = -ETIMEDOUT;
        }
    }
    return result;
}

static bool are_frozen;
static struct timespec fine, coarse;

void shim_freeze_clocks(bool frozen)
{
    clock_gettime(CLOCK_MONOTONIC, &fine), clock_gettime(CLOCK_MONOTONIC_COARSE, &coarse);
    are_frozen = frozen;
}

int clock_gettime(clockid_t clock, struct timespec *time)
{
    NEXT(clock_gettime);
    if (!are_frozen || (clock != CLOCK_MONOTONIC && clock != CLOCK_MONOTONIC_COARSE))
        return next(clock, time);
    *time = clock == CLOCK_MONOTONIC ? fine : coarse;
    return 0;
}
