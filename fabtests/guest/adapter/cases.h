// Each case prints what it saw, and says whether that is good.
#pragma once
#include "sides.h"

// transfers.c
bool passive(enum kind kind), passive_with_own_keys(enum kind kind), passive_at_once(enum kind kind);
bool registrations(enum kind kind), implicit_registrations(void), requests(void), memory_kinds(void), idle_poll(void);

// links.c
bool queue_pairs(void), inline_irdma(void), inline_bnxt(void), no_shared_queue(void), no_ack_timeout(void);
bool lost_route(void), ports(void), busy(void), seldom(void), flap(void);

// costs.c
bool costs(void);

// overruns.c
bool overrun_sends(void), overrun_receives(void), overrun_shared_receives(void), overrun_completions(void);
