// Ends the program when a call of libfabric fails, other than for want of room.
#include <rdma/fi_errno.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call) check(#call, call)
static long check(const char *call, long status)
{
    if (status < 0 && status != -FI_EAGAIN) {
        fprintf(stderr, "%s: %s\n", call, fi_strerror(-status));
        exit(1);
    }
    return status;
}
