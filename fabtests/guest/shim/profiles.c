// The limits of four families of adapter. File names are rdma-core's (providers/) and Linux's (drivers/infiniband/hw/).
//
// rxe stays RoCE under each of them, so it keeps the datagrams and the immediate data that iWARP lacks.
#include "internal.h"
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

// providers/mlx5/verbs.c: a request has room for a header and for its elements or its inline data, in blocks of 64 bytes.
static bool fits_mlx5(const struct ibv_qp_init_attr *wanted)
{
    unsigned long header = wanted->qp_type == IBV_QPT_UD ? 64 : 192, bytes = wanted->cap.max_inline_data;
    unsigned long body = MAX(16ul * wanted->cap.max_send_sge, bytes ? 4 + bytes : 0);
    return howmany(header + body, 64) * wanted->cap.max_send_wr <= 32768;
}

// irdma/uk.c: a request takes 1, 2, 4 or 8 quanta. irdma/defs.h: a queue has 32,768, of which 258 are reserved.
static bool fits_irdma(const struct ibv_qp_init_attr *wanted)
{
    unsigned elements = wanted->cap.max_send_sge, bytes = wanted->cap.max_inline_data;
    unsigned long quanta = elements >= 8 ? 8 : elements >= 4 || bytes > 39 ? 4 : elements >= 2 || bytes > 8 ? 2 : 1;
    return quanta * wanted->cap.max_send_wr + 258 <= 32768;
}

static const struct profile profiles[] = {
    {.name = "rxe", .inline_size = INT_MAX, .elements = INT_MAX, .read_elements = INT_MAX, .depth = INT_MAX,
     .reads = INT_MAX, .shared_receives = true, .atomics = true, .too_deep = EINVAL},
    // ConnectX. The firmware sets these, so they are from ibv_devinfo. It takes more inline than rxe's 512 bytes.
    {.name = "mlx5", .inline_size = 512, .elements = 30, .read_elements = 30, .depth = 32768, .reads = 16,
     .shared_receives = true, .atomics = true, .too_deep = EINVAL, .fits = fits_mlx5},
    // E810. Elements and reads: irdma/icrdma_hw.h. Inline size: irdma/uk.c. Refusals: providers/irdma/uverbs.c.
    {.name = "irdma", .inline_size = 101, .elements = 13, .read_elements = 13, .depth = (32768 - 258) / 8, .reads = 127,
     .too_deep = EINVAL, .fits = fits_irdma},
    // Inline size and refusals: providers/bnxt_re/verbs.c. Reads: bnxt_re/qplib_sp.h. The rest: bnxt_re/qplib_sp.c, by
    // which atomics need a recent chip and a PCIe setting, and the depth is at most this.
    {.name = "bnxt_re", .inline_size = 96, .elements = 6, .read_elements = 6, .depth = 65535 - 129, .reads = 126,
     .shared_receives = true, .silent = true},
    // Inline size, elements and depth: cxgb4/t4.h. One element for a read, and no atomics: cxgb4/provider.c.
    // Refusals: cxgb4/qp.c. Reads: cxgb4/cm.c, which had 8 before it had 32.
    {.name = "cxgb4", .inline_size = 280, .elements = 4, .read_elements = 1, .depth = 8189, .reads = 8,
     .shared_receives = true, .too_deep = E2BIG},
};

struct profile shim_profile;

struct profile shim_profile_named(const char *name)
{
    for (size_t index = 0; index < sizeof profiles / sizeof *profiles; index++)
        if (!strcmp(profiles[index].name, name))
            return profiles[index];
    shim_profile.name = name;
    violation("there is no such profile");
}

__attribute__((constructor)) static void choose_profile(void)
{
    shim_profile = shim_profile_named(getenv("WEFT_SHIM_PROFILE") ?: "rxe");
}
