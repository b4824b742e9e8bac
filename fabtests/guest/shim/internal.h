// What the shim's files share.
#pragma once
#include "shim.h"

#pragma GCC visibility push(hidden)

// Declares `real`, the function of libibverbs that a hook stands in for.
#define REAL(name) \
    static typeof(&name) real; \
    if (!real) \
    real = from_libibverbs(#name)
void *from_libibverbs(const char *name);

#define COUNT(field, amount) (shim_counts ? shim_counts->field += (amount) : 0)

// Both append a line to the file that WEFT_SHIM_LOG names.
void note_use(void);
__attribute__((noreturn, format(printf, 1, 2))) void violation(const char *format, ...);

enum queue_kind { SENDS, RECEIVES, COMPLETIONS };
// Starts the accounts of an empty queue of a queue pair, a shared receive queue or a completion queue.
void track(const void *owner, enum queue_kind kind, unsigned depth, bool signals_all);
void resize(const struct ibv_cq *owner, unsigned depth);
void reset(const struct ibv_qp *owner);
void forget(const struct ibv_cq *owner);
void patch_operations(struct ibv_context_ops *operations);

// Set while the driver posts a send.
extern __thread bool posting;

// Elements name a region by the addresses that the device knows, which are `shift` below the process's.
void note_region(uint32_t key, uint64_t shift);
// Counts the payload among the first `length` bytes of an element, if it is a copy.
void count_copies(const struct ibv_sge *element, size_t length, bool is_inline);
// Not null in lockstep.
extern bool (*in_application)(uint64_t address);

#pragma GCC visibility pop
