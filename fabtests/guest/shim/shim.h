// The shim makes rxe as strict as an adapter, and counts what is asked of it. This is what a program may set and read.
//
// LD_PRELOAD cannot reach what Weft takes by dlsym, so the hooks are below libibverbs' API: in the ibv_cmd_* functions
// that the rxe driver calls, in each context's table of operations, and in librdmacm's writes.
#pragma once
#include <infiniband/verbs.h>
#include <stdbool.h>

// An adapter's limits. Those of rxe hold too.
struct profile {
    const char *name;
    unsigned inline_size, elements, read_elements, depth, reads;
    bool shared_receives, atomics;
    // Whether the driver refuses a queue pair without setting errno, and cuts a deep queue short instead of refusing it.
    bool silent;
    // The error for a queue that is too deep.
    int too_deep;
    // Whether a send queue fits, where large requests make for fewer of them. May be null.
    bool (*fits)(const struct ibv_qp_init_attr *);
};

// WEFT_SHIM_PROFILE chooses it. A program may change it before it opens a device.
extern struct profile shim_profile;
struct profile shim_profile_named(const char *name);

struct counts {
    long registrations, queue_pairs, routes, sends, reads, writes, atomics;
    // rxe's are system calls, which an adapter does not need.
    long doorbells;
    // Bytes of payload, in lockstep.
    long copied;
};

// Where to count. While it is null, librdmacm's writes are not looked at, and there are no faults.
extern struct counts *shim_counts;

extern struct faults {
    bool no_ack_timeout;
    int lost_routes;
} shim_faults;

// Stops or releases CLOCK_MONOTONIC and its coarse form. CLOCK_MONOTONIC_RAW goes on.
void shim_freeze_clocks(bool frozen);

// Lockstep is a wire that takes one step each way, whatever the size: a receive completes one step after its message
// was posted, and a request after two. Payload is a run of at least eight bytes of the given value.
void shim_begin_lockstep(bool (*is_applications)(uint64_t address), unsigned char payload);
void shim_end_lockstep(void);
// Whether a completion waits for a poll in this step.
bool shim_is_due(void);
// Goes to the next step, and says whether any completion is still to be polled.
bool shim_step(void);
